"""The stages, and those that each command goes through."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.cube.mask_survey import MaskShares, mask_shares
from prestomap.pipeline.cube.places import are_inside, label_months
from prestomap.pipeline.cube.search import Refresh
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.public import public_job
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.methods.protocols import FittedMap, Method
from prestomap.pipeline.operations.estimate import estimate
from prestomap.pipeline.operations.workload import labelled_tiles
from prestomap.pipeline.runtime.progress import counted
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import FORMAT_VERSION
from prestomap.pipeline.storage.store import Store

log = logging.getLogger(__name__)


class Workflow:
    """Each stage does what it needs first, and skips what is current. What imports torch is imported when it runs."""

    def __init__(self, run: Run, methods: Sequence[Method], refresh: Refresh) -> None:
        self.run = run
        self.methods = methods
        self._labelled = [labels.with_test for method in methods for labels in method.labels.values()]
        self.cube = Cube(run, refresh, label_months(run, self._labelled))
        self.published: Store | None = None

    def plan(self) -> None:
        run = self.run
        grid = run.grid
        zones = [zone.name for zone in grid.extents]
        where = ", ".join(zones) if len(zones) < 5 else f"{len(zones)} zones"
        log.info("plan: %s of %d pixels in %s", counted(len(grid), "tile"), grid.size, where)
        findings = self.cube.scenes.searches.findings
        self.cube.weather.cells  # noqa: B018  (it raises now, not after the cube, if the weather misses the region)
        for method in self.methods:
            method.check_scenes(self.cube)
        months = run.job.period.each_month
        summary: dict[str, Any] = {
            "period": [str(months[0]), str(months[-1])],
            "tiles": len(grid),
            "tile_size": grid.size,
            "zones": zones,
            "sources": {name: source.model_dump() for name, source in findings.items()},
            "labelled_pixels": {
                name: len(labels.pixels) for method in self.methods for name, labels in method.labels.items()
            },
            "labelled_pixels_outside": sum(int((~are_inside(pixels, grid)).sum()) for pixels in self._labelled),
        }
        run.output.write_json(names.PLAN, {"format_version": FORMAT_VERSION, **summary, "job": public_job(run.job)})
        run.result.stages["plan"] = summary
        self._estimate(mask=None)

    def cost(self) -> None:
        """The estimate again, with a look at the mask."""
        self._estimate(mask_shares(self.run))

    def _estimate(self, mask: MaskShares | None) -> None:
        run = self.run
        if not run.only_checks:
            findings = self.cube.scenes.searches.findings
            labelled = labelled_tiles(run.job, run.grid, self._labelled)
            run.result.stages["plan"]["estimate"] = estimate(run.job, run.grid, findings, mask, labelled)

    def build_cube(self) -> None:
        self.cube.build()

    def samples(self) -> None:
        from prestomap.pipeline.training.samples import make_samples

        make_samples(self.cube)

    def pretrain(self) -> None:
        from prestomap.pipeline.training.pretrain import pretrain

        pretrain(self.cube)

    def metatrain(self) -> None:
        from prestomap.pipeline.training.metatrain import metatrain

        metatrain(self.cube)

    def fit(self) -> list[Sequence[FittedMap]]:
        """Each method's maps."""
        self.run.result.stages.setdefault("fit", {})
        return [method.fit(self.cube) for method in self.methods]

    def map(self) -> None:
        """The cube, the fits, and then the maps."""
        from prestomap.pipeline.mapping.stage import make_maps

        self.cube.build()
        maps = {}
        for method, fitted_maps in zip(self.methods, self.fit(), strict=True):
            for fitted in method.for_mapping(self.cube, fitted_maps):
                maps[fitted.product.name] = fitted
        in_job_order = [maps.pop(name) for name in self.run.job.maps] + list(maps.values())
        self.published = make_maps(self.cube, in_job_order)
        if self.published:
            self.run.outcome("map").details["store"] = self.published.folder.url
        else:
            self.cube.scenes.searches.mark_failed()

    def headlines(self) -> None:
        from prestomap.pipeline.results.published import PublishedMaps
        from prestomap.pipeline.results.reporting.headlines import headlines

        if self.published and not self.run.only_checks:
            by_map = headlines(PublishedMaps(self.run, self.published))
            self.run.outcome("map").details["headlines"] = {name: str(headline) for name, headline in by_map.items()}

    def report(self) -> None:
        from prestomap.pipeline.results.published import PublishedMaps
        from prestomap.pipeline.results.reporting.page import write_report

        if self.published and not self.run.only_checks:
            self.cube.tell_dropped()
            write_report(PublishedMaps(self.run, self.published), self.cube.scenes.searches.findings)

    def drop_other_months(self) -> None:
        self.cube.drop_other_months()


Stage = Callable[[Workflow], object]


@dataclass(frozen=True)
class Command:
    """`stages` gives what the command does for a job. It `uses_models` if the job's labels and weights are read."""

    stages: Callable[[Job], list[Stage]]
    refresh: Refresh = "never"
    uses_models: bool = True


def _cube(job: Job) -> list[Stage]:
    if job.cube.keep == "none":
        raise JobError("The job has `cube: {keep: false}`, so there is no cube to build. Remove that, or use `run`.")
    if job.maps:  # Their labels may still need the months that are to go.
        return [Workflow.plan, Workflow.build_cube]
    return [Workflow.plan, Workflow.build_cube, Workflow.drop_other_months]


def _samples(job: Job, stage: Stage = Workflow.samples) -> list[Stage]:
    return [stage] if job.samples.sites else [Workflow.plan, stage]


def _pretrain(job: Job) -> list[Stage]:
    return _samples(job, Workflow.pretrain)


def _metatrain(job: Job) -> list[Stage]:
    return [Workflow.metatrain] if job.metatrain.chips else [Workflow.plan, Workflow.metatrain]


def _fit(job: Job) -> list[Stage]:
    if not job.maps:
        raise JobError("The job has no maps to fit. Add one under `maps`.")
    return [Workflow.plan, Workflow.fit]


def _map(job: Job, last: Stage = Workflow.headlines) -> list[Stage]:
    if not job.makes_maps:
        raise JobError("The job has nothing to map. Add a map under `maps`, or set `embeddings: true`.")
    return [Workflow.plan, Workflow.map, last, Workflow.drop_other_months]


def _report(job: Job) -> list[Stage]:
    return _map(job, Workflow.report)


def _run(job: Job) -> list[Stage]:
    """Up to the last thing that the job asks for."""
    if job.makes_maps:
        return _report(job)
    if job.model.weights == "pretrain":
        return _pretrain(job)
    if "metatrain" in job.model_fields_set:
        return _metatrain(job)
    if "samples" in job.model_fields_set:
        return _samples(job)
    if job.cube.keep == "none":
        raise JobError("The job keeps no cube and has no maps, so there is nothing to make. Add `maps`.")
    return _cube(job)


COMMANDS = {
    "plan": Command(lambda job: [Workflow.plan, Workflow.cost], "always"),
    "cube": Command(_cube, "once the cube was built", uses_models=False),
    "samples": Command(_samples, uses_models=False),
    "pretrain": Command(_pretrain, uses_models=False),
    "metatrain": Command(_metatrain, uses_models=False),
    "fit": Command(_fit),
    "map": Command(_map),
    "report": Command(_report),
    "run": Command(_run, "once the cube was built"),
}
