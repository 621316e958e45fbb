"""The methods that a job's maps name. They import torch, so each is imported only if it is needed."""

from collections.abc import Mapping

from prestomap.pipeline.grid import Grid
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.labels.of_map import labels_of_map
from prestomap.pipeline.labels.read import Labels
from prestomap.pipeline.methods.protocols import Method
from prestomap.pipeline.storage.output import Output


def methods_of(job: Job, grid: Grid, output: Output | None) -> list[Method]:
    """Without an `output`, labels are not held against the periods that they taught before."""
    methods: list[Method] = []
    chip_labels = _labels(job, job.meteor_maps, grid, output)
    pixel_labels = _labels(job, job.pixel_maps, grid, output)
    if job.meteor_maps:
        from prestomap.pipeline.methods.meteor.method import MeteorMethod

        methods.append(MeteorMethod(job, chip_labels))
    if job.pixel_maps or job.embeddings:
        from prestomap.pipeline.methods.pixel.method import PixelMethod

        methods.append(PixelMethod(job, pixel_labels))
    return methods


def _labels(job: Job, maps: Mapping[str, Map], grid: Grid, output: Output | None) -> dict[str, Labels]:
    return {name: labels_of_map(name, job, grid, output) for name, spec in maps.items() if spec.labels or spec.series}
