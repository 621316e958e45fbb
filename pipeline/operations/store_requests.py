"""The requests that a run makes of an object store. `tests/e2e/test_estimate.py` holds them against a count."""

from typing import NamedTuple

from prestomap.pipeline.grid import tiles_across_sheet
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.operations.workload import Reading, Workload
from prestomap.pipeline.runtime.task import SLOW
from prestomap.pipeline.storage.layout import OVERVIEW_SHARD, ArrayLayout

# A record is read before its work and by its task; the cube's and the mask's, after it too.
_READS_OF_A_RECORD = 2
_COVERAGE_LAYERS = 2
# For each level of each zone, besides the layers: its group, coordinates and CRS.
_OTHER_DOCUMENTS = 9
_SURVEYED_TILES = 128
# The lock, the journal, searches, heads and the report.
_FIXED_READS = 400
_FIXED_WRITES = 100


class Requests(NamedTuple):
    """`writes` are those of the dearer kind: PUT, COPY and LIST."""

    reads: float = 0
    writes: float = 0

    def plus(self, *others: "Requests") -> "Requests":
        return Requests(*map(sum, zip(self, *others, strict=True)))


def store_requests(work: Workload, keeps_cube: bool, is_first: bool = True) -> Requests:
    """Of the first run, or of one a month later."""
    requests = Requests(_FIXED_READS, _FIXED_WRITES)
    if work.job.mask and is_first:
        requests = requests.plus(Requests((_READS_OF_A_RECORD + 1) * work.sheets, len(work.grid) + work.sheets))
    if keeps_cube:
        requests = requests.plus(_cube(work, is_first))
    if keeps_cube and work.job.makes_maps:
        requests = requests.plus(_series(work))
    if work.job.makes_maps:
        requests = requests.plus(_maps(work))
    return requests


def _cube(work: Workload, is_first: bool) -> Requests:
    """A mask leaves out fewer of the sheets than of the tiles."""
    kept_sheets = work.sheets * work.share_read**0.5
    requests = Requests()
    for reading in work.readings:
        composites = reading.composites if is_first else int(reading.sensor.is_monthly)
        reads = composites * (_READS_OF_A_RECORD * work.sheets + kept_sheets)
        requests = requests.plus(Requests(reads, composites * kept_sheets * (len(reading.sensor.variables) + 1)))
    return requests


def _series(work: Workload) -> Requests:
    """Reading the cube: a tile's chunks of each layer and month, and their shard's index, which a batch reads once."""
    shards = sum(reading.composites * _inputs(reading) for reading in work.readings)
    size = work.grid.size
    layout = ArrayLayout.of_cube(next(iter(work.grid.extents.values())), work.job.period.each_month, with_room=True)
    chunks = (size // layout.chunk) ** 2
    # One tile at a time, it lies between every tile and none, by how many workers share a sheet.
    indices = 1 / min(max(2, SLOW.size(len(work.grid))), tiles_across_sheet(size) ** 2)
    sampled_tiles = work.labelled.own + min(work.mapped_tiles, _SURVEYED_TILES)
    records = work.labelled.own * sum(reading.composites for reading in work.readings)
    return Requests(shards * (work.mapped_tiles * (chunks + indices) + 2 * sampled_tiles) + records, work.labelled.own)


def _inputs(reading: Reading) -> int:
    return sum(not variable.is_count for variable in reading.sensor.variables)


def _maps(work: Workload) -> Requests:
    """Their tiles, overviews and metadata, and the sums of their areas."""
    tiles = len(work.grid)
    layers = _layers(work.job)
    with_overviews = layers - 2 * bool(work.job.embeddings)
    shards_of_overviews = 0.0
    documents = 0
    for extent in work.grid.extents.values():
        levels = len(ArrayLayout.of_maps(extent).overview_levels)
        shards_of_overviews += levels
        documents += (levels + 1) * (with_overviews + _OTHER_DOCUMENTS)
    shards_of_overviews += work.grid.pixels / OVERVIEW_SHARD**2 / 3

    records = tiles + shards_of_overviews
    writes = layers * work.mapped_tiles + with_overviews * shards_of_overviews + records + documents
    summed = 1 + 2 * len(work.job.maps)
    of_mask = 2 * tiles if work.job.mask else 0
    return Requests(_READS_OF_A_RECORD * records + with_overviews * records + summed * tiles + of_mask, writes)


def _layers(job: Job) -> int:
    is_fast = job.inference.mode == "fast"
    layers = _COVERAGE_LAYERS + (2 + is_fast) * bool(job.embeddings)
    for spec in job.maps.values():
        layers += 4 + (spec.task == "regression") + bool(spec.smooth) + is_fast
    return layers
