"""The estimate, as `plan` prints it."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

_KEEP_AS_WRITTEN = {"all": "true", "period": "period", "none": "false"}
_LEAST_HOURS_TOLD = 0.01
_LEAST_COST_TOLD = 0.005


def describe(plan: Mapping[str, Any]) -> str:
    figures = plan["estimate"]
    if "sites" in figures:
        sizes = f"{decimal(figures['bytes_read'])} to read, {decimal(figures['bytes_stored'])} to store"
        cost = f"{figures['core_hours']:,.1f} core-hours ({figures['compute_cost']:,.2f})"
        return f"{figures['sites']:,} sites: about {sizes}, and {cost} before training"
    scenes = ", ".join(f"{count:,} of {kind}" for kind, count in figures["scenes"].items())
    guess = "" if figures["searched"] else ", at a guess"
    heading = f"{figures['square_km']:,.1f} km2 in {plan['tiles']:,} tiles; scenes{guess}: {scenes}"
    return "\n".join([heading, *_mask(figures), *_table(figures), *_largest(figures), *_fast_mode(figures)])


def _mask(figures: Mapping[str, Any]) -> list[str]:
    if figures["mask_share"] is not None:
        return [f"The mask keeps about {100 * figures['mask_share']:.3g}% of that."]
    return ["The mask has not been looked at, so all of the region counts."] if figures["has_mask"] else []


def _table(figures: Mapping[str, Any]) -> list[str]:
    lines = [
        f"Estimates, at {figures['price_per_core_hour']:g} a core-hour:",
        "  cube.keep       read    stored  core-hours    compute   requests  storage/month     egress      total"
        "  next month",
    ]
    for keep, choice in figures["choices"].items():
        mark = "*" if keep == figures["keep"] else " "
        sizes = f"{decimal(choice['bytes_read']):>10}{decimal(choice['bytes_stored']):>10}{choice['core_hours']:12,.2f}"
        costs = choice["costs"]
        money = (
            f"{choice['compute_cost']:11,.2f}{costs['requests']:11,.2f}{choice['storage_cost_per_month']:15,.2f}"
            f"{costs['egress']:11,.2f}{choice['total_cost']:11,.2f}{choice['next_month']['total_cost']:12,.2f}"
        )
        lines.append(f"{mark} {_KEEP_AS_WRITTEN[keep]:10}{sizes}{money}")
    return lines


def _largest(figures: Mapping[str, Any]) -> list[str]:
    item = figures["largest_item"]
    cost = figures["costs"][item]
    if cost < _LEAST_COST_TOLD:
        return []
    return [f"The largest item is {item}: {cost:,.2f}, or {cost / figures['total_cost']:.0%} of the total."]


def _fast_mode(figures: Mapping[str, Any]) -> list[str]:
    exact = figures["map_core_hours"]["exact"]
    saved = exact - figures["map_core_hours"]["fast"]
    if saved < _LEAST_HOURS_TOLD:
        return []
    verb = "saves" if figures["mode"] == "fast" else "would save"
    return [
        f"`inference: {{mode: fast}}` {verb} about {saved:,.2f} of the {exact:,.2f} core-hours of exact mapping "
        f"({saved * figures['price_per_core_hour']:,.2f})."
    ]
