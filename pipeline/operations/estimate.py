"""What a job will read, store and cost, before anything is spent. `docs/operations.md` gives the method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prestomap.pipeline.cube.findings import Findings
from prestomap.pipeline.cube.mask_survey import MaskShares
from prestomap.pipeline.grid import DEFAULT_METRES, Grid
from prestomap.pipeline.job.schema import Compute, Job
from prestomap.pipeline.operations.rates import fitting_seconds, mapping_seconds
from prestomap.pipeline.operations.store_requests import Requests, store_requests
from prestomap.pipeline.operations.workload import Ingest, LabelledTiles, Reading, Workload
from prestomap.pipeline.training.sites import PAPER_SIZE

KEEPS = ("all", "period", "none")
_MAP_BYTES = 10.0
_EMBEDDING_BYTES = 125.0
_SAMPLE_BYTES = 24
# With 50 ms added to each request, reading takes a fifth longer.
_LATENCY = 0.2
_NO_LABELS = LabelledTiles()


@dataclass(frozen=True)
class _Bill:
    """One run. `stored` is all that the output holds after it, and `fetched` the maps that are taken out of a cloud."""

    prices: Compute
    ingest: Ingest
    mapping_seconds: float
    requests: Requests
    stored: float
    fetched: float

    @property
    def waiting_seconds(self) -> float:
        """Two readers share a core, so one's wait for its bytes hides behind the other's work."""
        for_bytes = self.ingest.remote_bytes * 8 / 1e6 / self.prices.megabits
        return max(_LATENCY * self.ingest.remote_seconds, for_bytes - self.ingest.remote_seconds)

    @property
    def core_hours(self) -> float:
        return (self.ingest.seconds + self.waiting_seconds + self.mapping_seconds) / 3600

    @property
    def items(self) -> dict[str, float]:
        prices = self.prices
        core_second = prices.price / 3600
        return {
            "reading scenes": self.ingest.seconds * core_second,
            "waiting for providers": self.waiting_seconds * core_second,
            "fitting and mapping": self.mapping_seconds * core_second,
            "requests": (self.requests.reads * prices.read_price + self.requests.writes * prices.write_price) / 1e6,
            "a month's storage": self.stored / 1e12 * prices.storage_price,
            "egress": (self.fetched * prices.egress_price + self.ingest.remote_bytes * prices.transfer_price) / 1e12,
        }

    def summary(self) -> dict[str, Any]:
        items = self.items
        return {
            "bytes_read": round(self.ingest.bytes),
            "bytes_stored": round(self.stored),
            "core_hours": round(self.core_hours, 4),
            "waiting_core_hours": round(self.waiting_seconds / 3600, 4),
            "requests": {"reads": round(self.requests.reads), "writes": round(self.requests.writes)},
            "compute_cost": round(self.core_hours * self.prices.price, 4),
            "storage_cost_per_month": round(items["a month's storage"], 4),
            "costs": {name: round(cost, 4) for name, cost in items.items()},
            "total_cost": round(sum(items.values()), 4),
            "largest_item": max(items, key=lambda name: items[name]),
        }


def estimate(
    job: Job,
    grid: Grid,
    findings: Mapping[str, Findings] | None = None,
    mask: MaskShares | None = None,
    labelled: LabelledTiles = _NO_LABELS,
) -> dict[str, Any]:
    work = Workload(job, grid, Reading.all_of(job, job.period.months, findings), mask, labelled)
    map_seconds = mapping_seconds(job, work.mapped_pixels)
    seconds = map_seconds[job.inference.mode] + fitting_seconds(job)
    choices = {keep: _choice(work, keep, seconds) for keep in KEEPS}
    overall = {
        "square_km": round(grid.hectares / 100, 2),
        "scenes": {name: source.scenes for name, source in findings.items()} if findings else _usual_scenes(work),
        "searched": findings is not None,
        "has_mask": job.mask is not None,
        "mask_share": round(mask.pixels, 4) if mask else None,
        "price_per_core_hour": job.compute.price,
        "keep": job.cube.keep,
        "mode": job.inference.mode,
        "map_core_hours": {mode: round(of_mode / 3600, 4) for mode, of_mode in map_seconds.items()},
    }
    return overall | choices[job.cube.keep] | {"choices": choices}


def _usual_scenes(work: Workload) -> dict[str, int]:
    fine_pixels = work.grid.pixels * (work.grid.metres / DEFAULT_METRES) ** 2
    return {
        reading.sensor.name: round(reading.passes * max(1, fine_pixels / reading.sensor.cost.scene_pixels))
        for reading in work.readings
        if reading.sensor.cost.scene_pixels
    }


def _choice(work: Workload, keep: str, seconds: float) -> dict[str, Any]:
    """The first run with this `cube.keep`, and the next month's. An output on a disk has no requests or egress."""
    job = work.job
    months = job.period.months
    keeps_cube = keep != "none"
    is_in_cloud = "://" in job.locate(job.output)
    of_a_pixel = sum(reading.sensor.cost.stored_bytes * reading.composites for reading in work.readings)
    cube_bytes = work.grid.pixels * work.share_read * of_a_pixel if keeps_cube else 0
    map_bytes = work.mapped_pixels * (_MAP_BYTES * len(job.maps) + (_EMBEDDING_BYTES if job.embeddings else 0))

    def bill(ingest: Ingest, stored: float, is_first: bool) -> dict[str, Any]:
        requests = store_requests(work, keeps_cube, is_first) if is_in_cloud else Requests()
        return _Bill(job.compute, ingest, seconds, requests, stored, map_bytes if is_in_cloud else 0).summary()

    ingest = work.ingest(keeps_cube)
    added = map_bytes + (cube_bytes / months if keep == "all" else 0)
    first = bill(ingest.plus(work.ingest_of_labels(keeps_cube)), cube_bytes + map_bytes, is_first=True)
    later = bill(ingest.times(1 / months if keeps_cube else 1), cube_bytes + map_bytes + added, is_first=False)
    return first | {"next_month": later | {"bytes_added": round(added)}}


def estimate_sites(job: Job) -> dict[str, Any]:
    """For a pre-training set from scattered sites, whose scenes are not known until the sites are chosen."""
    sites = job.samples.sites or 0
    side = job.samples.site_size or PAPER_SIZE
    months = job.sample_period.months
    ingest = Ingest.of(Reading.all_of(job, months), sites, side, job.grid.resolution)
    stored = sites * min(job.samples.pixels, side**2) * months * _SAMPLE_BYTES
    return {"sites": sites} | _Bill(job.compute, ingest, 0, Requests(), stored, 0).summary()
