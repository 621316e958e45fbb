"""What a job will read, store and cost, before anything is spent. `docs/operations.md` gives the method."""

from collections.abc import Mapping
from typing import Any

from prestomap.pipeline.grid import Grid, tiles_across_sheet
from prestomap.pipeline.job.schema import Job

# Stored bytes for a pixel and month, with 1 for terrain's one; and the same for one pass as the provider compresses it.
_STORED = {"s2": 8.3, "s1": 2.8, "landcover": 0.1, "dem": 5.0}
_READ = {"s2": 7.4, "s1": 6.7, "landcover": 0.1, "dem": 0.6}
_TYPICAL_PASSES = {"s2": 6.0, "s1": 2.5}
_SCENE_PIXELS = {"s2": 1.0e8, "s1": 4.0e8}
_BLOCK = 512
# Core-seconds for a million pixels: for each pass read, and for mapping twelve months.
_INGEST_SECONDS = {"s2": 0.16, "s1": 0.16, "landcover": 0.02, "dem": 0.5}
# Fast mode's is the student's 11, and the exact model's for the 2.3% of pixels that are passed on.
_MAP_SECONDS = {"exact": 250.0, "fast": 17.0}
_MAP_BYTES, _EMBEDDING_BYTES, _SAMPLE_BYTES = 10.0, 125.0, 24


def estimate(job: Job, grid: Grid, found: Mapping[Any, Mapping[str, Any]] | None = None) -> dict[str, Any]:
    """`found` is the searches' summary. Without it, satellites are taken to pass as often as they usually do."""
    pixels, months = grid.pixels, job.period.months
    kinds = [kind for kind in job.sources.active() if kind != "weather"]
    repeats = {kind: 1 if kind == "dem" else months for kind in kinds}
    passes = {
        kind: found[kind]["passes"]
        if found and kind in _TYPICAL_PASSES
        else repeats[kind] * _TYPICAL_PASSES.get(kind, 1)
        for kind in kinds
    }
    scenes = (
        {kind: summary["scenes"] for kind, summary in found.items()}
        if found
        else {
            kind: round(passes[kind] * max(1, pixels / size)) for kind, size in _SCENE_PIXELS.items() if kind in kinds
        }
    )
    cube = pixels * sum(_STORED[kind] * repeats[kind] for kind in kinds)
    maps = pixels * (_MAP_BYTES * len(job.maps) + _EMBEDDING_BYTES * job.embeddings)
    mapping = pixels / 1e6 * _MAP_SECONDS[job.inference.mode] * months / 12 / 3600 * bool(maps)

    choices = {}
    for keep in ("all", "period", "none"):
        # A window also pulls in the provider's blocks that its edges cut.
        side = min(grid.size * (1 if keep == "none" else tiles_across_sheet(grid.size)), pixels**0.5)
        fetched = pixels * (1 + _BLOCK / side) ** 2
        read = fetched * sum(_READ[kind] * passes[kind] for kind in kinds)
        ingest = fetched / 1e6 * sum(_INGEST_SECONDS[kind] * passes[kind] for kind in kinds) / 3600
        stored, again = maps + cube * (keep != "none"), 1 if keep == "none" else 1 / months
        choices[keep] = {
            "bytes_read": round(read),
            "bytes_stored": round(stored),
            "core_hours": round(ingest + mapping, 4),
            "compute_cost": round((ingest + mapping) * job.compute.price, 4),
            "storage_cost_per_month": round(stored / 1e12 * job.compute.storage_price, 4),
            "next_month": {
                "bytes_read": round(read * again),
                "bytes_added": round(maps + cube / months * (keep == "all")),
                "compute_cost": round((ingest * again + mapping) * job.compute.price, 4),
            },
        }
    about = {
        "square_km": round(pixels / 1e4, 2),
        "scenes": scenes,
        "searched": found is not None,
        "price_per_core_hour": job.compute.price,
    }
    return about | {"keep": job.cube.keep} | choices[job.cube.keep] | {"choices": choices}


def estimate_sites(job: Job) -> dict[str, Any]:
    """For a pre-training set from scattered sites, whose scenes are not known until the sites are chosen."""
    sites, side, months = job.samples.sites or 0, job.samples.site_size or 510, job.sample_period.months
    passes = {
        kind: 1 if kind == "dem" else months * _TYPICAL_PASSES.get(kind, 1)
        for kind in job.sources.active()
        if kind != "weather"
    }
    fetched = sites * (side + _BLOCK) ** 2
    hours = fetched / 1e6 * sum(_INGEST_SECONDS[kind] * count for kind, count in passes.items()) / 3600
    return {
        "sites": sites,
        "bytes_read": round(fetched * sum(_READ[kind] * count for kind, count in passes.items())),
        "bytes_stored": sites * min(job.samples.pixels, side**2) * months * _SAMPLE_BYTES,
        "core_hours": round(hours, 4),
        "compute_cost": round(hours * job.compute.price, 4),
    }


def describe(plan: Mapping[str, Any]) -> str:
    from rich.filesize import decimal

    figures = plan["estimate"]
    if "sites" in figures:
        sizes = f"{decimal(figures['bytes_read'])} to read, {decimal(figures['bytes_stored'])} to store"
        cost = f"{figures['core_hours']:,.1f} core-hours ({figures['compute_cost']:,.2f})"
        return f"{figures['sites']:,} sites: about {sizes}, and {cost} before training"
    scenes = ", ".join(f"{count:,} of {kind}" for kind, count in figures["scenes"].items())
    lines = [
        f"{figures['square_km']:,.1f} km2 in {plan['tiles']:,} tiles; "
        f"scenes{'' if figures['searched'] else ', at a guess'}: {scenes}",
        f"Estimates, at {figures['price_per_core_hour']:g} a core-hour:",
        "    cube.keep       read    stored  core-hours    compute  storage/month  next month",
    ]
    for keep, own in figures["choices"].items():
        name = {"none": "false"}.get(keep, keep)
        lines.append(
            f"{'*' if keep == figures['keep'] else ' '} {name:10}"
            f"{decimal(own['bytes_read']):>10}{decimal(own['bytes_stored']):>10}{own['core_hours']:12,.2f}"
            f"{own['compute_cost']:11,.2f}{own['storage_cost_per_month']:15,.2f}"
            f"{own['next_month']['compute_cost']:12,.2f}"
        )
    return "\n".join(lines)
