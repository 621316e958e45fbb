"""What a job will read, store and cost, before anything is spent. `docs/operations.md` gives the method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prestomap.pipeline.cube.findings import Findings
from prestomap.pipeline.grid import DEFAULT_METRES, Grid, tiles_across_sheet
from prestomap.pipeline.grid.tiles import SHEETS_ACROSS_SPREAD
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.operations.rates import mapping_seconds
from prestomap.pipeline.training.sites import PAPER_SIZE
from prestomap.stac.sensor import Sensor

# The side of a provider's blocks. A window also pulls in those that its edges cut.
_BLOCK = 512
_MAP_BYTES = 10.0
_EMBEDDING_BYTES = 125.0
_SAMPLE_BYTES = 24
_LEAST_HOURS_TOLD = 0.01
_KEEP_AS_WRITTEN = {"all": "true", "period": "period", "none": "false"}


@dataclass(frozen=True)
class _Reading:
    """One sensor over a period: its `composites` of each pixel, and the `passes` that are read for them."""

    sensor: Sensor
    composites: int
    passes: float

    @classmethod
    def all_of(cls, job: Job, months: int, findings: Mapping[str, Findings] | None = None) -> list["_Reading"]:
        """Without `findings`, satellites are taken to pass as often as they usually do."""
        readings = []
        for source in job.sources.active().values():
            sensor = source.sensor
            composites = months if sensor.is_monthly else 1
            typical = sensor.cost.typical_passes
            passes = findings[sensor.name].passes if findings and typical else composites * (typical or 1)
            if not sensor.has_own_grid:
                readings.append(cls(sensor, composites, passes))
        return readings


def _ingest(readings: list[_Reading], pixels: float, window: float, metres: int) -> tuple[float, float]:
    """The bytes and core-hours to read so many pixels, in squares of this side.

    They follow the area on the ground. A provider's overviews can only lower them.
    """
    factor = metres / DEFAULT_METRES
    read_bytes = 0.0
    seconds = 0.0
    for reading in readings:
        sensor = reading.sensor
        side = window * factor
        fetched = reading.passes * pixels * (factor * (1 + _BLOCK / side)) ** 2
        read_bytes += fetched * sensor.cost.read_bytes
        seconds += fetched / 1e6 * sensor.cost.seconds
    return read_bytes, seconds / 3600


def estimate(job: Job, grid: Grid, findings: Mapping[str, Findings] | None = None) -> dict[str, Any]:
    readings = _Reading.all_of(job, job.period.months, findings)
    map_hours = {mode: seconds / 3600 for mode, seconds in mapping_seconds(job, grid.pixels).items()}
    choices = {keep: _cost(job, grid, readings, keep, map_hours[job.inference.mode]) for keep in _KEEP_AS_WRITTEN}
    if findings:
        scenes = {name: source.scenes for name, source in findings.items()}
    else:
        fine_pixels = grid.pixels * (grid.metres / DEFAULT_METRES) ** 2
        scenes = {
            reading.sensor.name: round(reading.passes * max(1, fine_pixels / reading.sensor.cost.scene_pixels))
            for reading in readings
            if reading.sensor.cost.scene_pixels
        }
    overall = {
        "square_km": round(grid.hectares / 100, 2),
        "scenes": scenes,
        "searched": findings is not None,
        "price_per_core_hour": job.compute.price,
        "keep": job.cube.keep,
        "mode": job.inference.mode,
        "map_core_hours": {mode: round(hours, 4) for mode, hours in map_hours.items()},
    }
    return overall | choices[job.cube.keep] | {"choices": choices}


def _cost(job: Job, grid: Grid, readings: list[_Reading], keep: str, map_hours: float) -> dict[str, Any]:
    pixels = grid.pixels
    months = job.period.months
    price = job.compute.price
    keeps_cube = keep != "none"
    window = grid.size * tiles_across_sheet(grid.size) * (SHEETS_ACROSS_SPREAD if keeps_cube else 1)
    read_bytes, ingest_hours = _ingest(readings, pixels, min(window, pixels**0.5), grid.metres)

    cube_bytes = pixels * sum(reading.sensor.cost.stored_bytes * reading.composites for reading in readings)
    map_bytes = pixels * (_MAP_BYTES * len(job.maps) + (_EMBEDDING_BYTES if job.embeddings else 0))
    stored_bytes = map_bytes + (cube_bytes if keeps_cube else 0)
    read_again = 1 / months if keeps_cube else 1
    return {
        "bytes_read": round(read_bytes),
        "bytes_stored": round(stored_bytes),
        "core_hours": round(ingest_hours + map_hours, 4),
        "compute_cost": round((ingest_hours + map_hours) * price, 4),
        "storage_cost_per_month": round(stored_bytes / 1e12 * job.compute.storage_price, 4),
        "next_month": {
            "bytes_read": round(read_bytes * read_again),
            "bytes_added": round(map_bytes + (cube_bytes / months if keep == "all" else 0)),
            "compute_cost": round((ingest_hours * read_again + map_hours) * price, 4),
        },
    }


def estimate_sites(job: Job) -> dict[str, Any]:
    """For a pre-training set from scattered sites, whose scenes are not known until the sites are chosen."""
    sites = job.samples.sites or 0
    side = job.samples.site_size or PAPER_SIZE
    months = job.sample_period.months
    read_bytes, hours = _ingest(_Reading.all_of(job, months), sites * side**2, side, job.grid.resolution)
    return {
        "sites": sites,
        "bytes_read": round(read_bytes),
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
    for keep, choice in figures["choices"].items():
        name = _KEEP_AS_WRITTEN[keep]
        lines.append(
            f"{'*' if keep == figures['keep'] else ' '} {name:10}"
            f"{decimal(choice['bytes_read']):>10}{decimal(choice['bytes_stored']):>10}{choice['core_hours']:12,.2f}"
            f"{choice['compute_cost']:11,.2f}{choice['storage_cost_per_month']:15,.2f}"
            f"{choice['next_month']['compute_cost']:12,.2f}"
        )
    saved = figures["map_core_hours"]["exact"] - figures["map_core_hours"]["fast"]
    if saved >= _LEAST_HOURS_TOLD:
        verb = "saves" if figures["mode"] == "fast" else "would save"
        lines.append(
            f"`inference: {{mode: fast}}` {verb} about {saved:,.2f} of the "
            f"{figures['map_core_hours']['exact']:,.2f} core-hours of exact mapping "
            f"({saved * figures['price_per_core_hour']:,.2f})."
        )
    return "\n".join(lines)
