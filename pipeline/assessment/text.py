"""What `assess` found, for people."""

from collections.abc import Mapping
from typing import Any


def with_margin(figure: Mapping[str, float] | None, style: str = ".3f", sign: str = "+-") -> str:
    return f"{figure['estimate']:{style}} {sign} {figure['ci95']:{style}}" if figure else "-"


def hectares_style(total: float) -> str:
    return ",.0f" if total >= 10_000 else ",.1f"


def describe(result: Mapping[str, Any]) -> str:
    if "sample" in result:
        return (
            f"Wrote {result['points']} points to {result['sample']}. Fill in `{result['column']}` for all of them, "
            "and give the file as --reference."
        )
    if "suggestions" in result:
        return (
            f"Wrote {result['points']} points to {result['suggestions']}. Label them, and add them to the map's labels."
        )
    if "zones" in result:
        return f"Wrote the sums of {len(result['zones'])} zones to {result['table']}."
    lines = [f"{result['map']} against {result['points']} points, with 95% intervals"]
    lines += [
        f"  left out, {why}: {count}" for why, count in result["left_out"].items() if count and isinstance(count, int)
    ]
    if "area_ha" not in result:
        return "\n".join(
            lines + [f"{key:6}{with_margin(result[key], '.4g')}" for key in ("rmse", "mae", "bias", "mean")]
        )
    width, style = max(map(len, ["class", *result["area_ha"]])), hectares_style(sum(result["mapped_ha"].values()))
    lines += [f"overall accuracy {with_margin(result['overall_accuracy'])}"]
    lines += [f"{'class':{width}}{'mapped ha':>14}{'estimated ha':>26}{'precision':>17}{'recall':>17}"]
    for name, area in result["area_ha"].items():
        accuracies = "".join(
            f"{with_margin(result[key][name]):>17}" for key in ("users_accuracy", "producers_accuracy")
        )
        lines.append(f"{name:{width}}{result['mapped_ha'][name]:14{style}}{with_margin(area, style):>26}{accuracies}")
    return "\n".join(lines)
