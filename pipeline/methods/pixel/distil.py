"""Fast mode: distil a student for each map, set what it passes on, and audit it before any tile is mapped."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from prestomap.models.fast.student import Goal, Student
from prestomap.models.fast.tuning import Promise
from prestomap.pipeline.cube import sampling
from prestomap.pipeline.cube.cube import Cube
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import random_pixels
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.methods.pixel.lessons import AuditTask, DistilTask, LabelRequest, LabelTask, Lesson
from prestomap.pipeline.methods.pixel.maps import ExactMap, FastMap, HeadMap
from prestomap.pipeline.methods.pixel.sizes import Sizes
from prestomap.pipeline.methods.protocols import FittedMap
from prestomap.pipeline.runtime.run_tasks import Step, gather
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import SOLE, Records, TaskResults

log = logging.getLogger(__name__)

# Raised when students of an earlier release must be distilled again.
_VERSION = 3
# The chance that a promise is wrong.
_RISK = 0.05
# Where every tile would cost too much to read for a sample, it is drawn round this many places.
_CLUSTERS = 1000
_CLUSTER_REACH = 128
# An audit draws the pixels that lean towards a rare class up to so many times as densely as the rest.
_MOST_DENSITY = 8
_EMBEDDING_TOLERANCE = 0.01


def in_fast_mode(cube: Cube, maps: Sequence[ExactMap]) -> Sequence[FittedMap]:
    """Each map with its audited student, if it gains by one."""
    run = cube.run
    settings = run.job.inference
    pixels = run.grid.pixels * cube.mask.share
    sizes = Sizes.of(pixels, settings)
    if not sizes.is_worth_it(pixels):
        log.info("map: %.0f pixels are too few to gain from fast mode, so they are mapped exactly", pixels)
        return maps
    promise = Promise(settings.agreement, sizes.audit, _RISK)
    by_name = {fitted.product.name: fitted for fitted in maps}
    lessons = {name: _lesson(fitted, sizes, promise, run.job) for name, fitted in by_name.items()}
    students = _audited_students(_Sampler(cube, by_name, sizes), lessons)

    ready: list[FittedMap] = []
    for name, fitted in by_name.items():
        student = students.get(name)
        if student is None or student.audit is None or not student.audit.holds:
            log.warning(
                "%s: fast mode did not reach an agreement of %g, so it is mapped exactly.", name, settings.agreement
            )
            ready.append(fitted)
            continue
        audit = student.audit
        percentages = [100 * share for share in (audit.agreement, audit.lower_bound, audit.exact_share)]
        log.info("map: fast %s agrees with exact on %.2f%% (at least %.2f%%), and passes %.1f%% on", name, *percentages)
        if audit.accuracy_loss is not None:
            log.info(
                "map: fast %s is expected to lose %.2f points of accuracy", name, 100 * max(0, audit.accuracy_loss)
            )
        run.outcome("map").details.setdefault("fast", {})[name] = audit.to_json()
        ready.append(FastMap(fitted, student))
    return ready


def _audited_students(sampler: "_Sampler", lessons: Mapping[str, Lesson]) -> dict[str, Student]:
    """A student whose pixels have changed is audited anew. If it passes as it is, its tiles stand."""
    cube = sampler.cube
    run = cube.run
    pixels = fingerprint(cube.fingerprints.of_region(), cube.mask.of_region(), sorted(map(str, cube.failed_tiles)))
    records = Records(run.output, names.MODEL_RECORDS)
    students = {}
    due: dict[str, TaskResults] = {}
    for name, lesson in lessons.items():
        wanted = Provenance.of({"the model or `inference`": lesson.fingerprint, "the scenes or `mask`": pixels})
        results = records.expect(f"{run.job.period}/students/{name}", wanted)
        if run.is_due("map", f"Fast mode for {name}", results):
            due[name] = results
        file = names.student(run.job.period, name)
        if file in results.record.files:
            student = records.load(results.key, file, partial(Student.from_bytes, name=file))
            if student.lesson_fingerprint == lesson.fingerprint:
                students[name] = student

    untaught = [lessons[name] for name in due if name not in students]
    students |= sampler.teach(untaught)
    for lesson in untaught:
        if lesson.name not in students:  # The sample had nothing to teach with, which is a result too.
            with due.pop(lesson.name).writing([SOLE]):
                pass
    for name, student in sampler.audit([AuditTask(lessons[name], students[name]) for name in due]).items():
        students[name] = student
        due[name].save(names.student(run.job.period, name), student.to_bytes())
    return students


def _lesson(fitted: ExactMap, sizes: Sizes, promise: Promise, job: Job) -> Lesson:
    product = fitted.product
    goal, tolerance = _goal(fitted, job)
    head = fitted.head if isinstance(fitted, HeadMap) else None
    return Lesson(
        product.name,
        goal,
        tolerance,
        head.classes if head else (),
        head.thresholds if head and head.classes else None,
        promise,
        job.inference.precision,
        job.period.months,
        sizes.steps,
        fingerprint(_VERSION, product.recipe, tolerance, promise.agreement, sizes.teaching),
    )


def _goal(fitted: ExactMap, job: Job) -> tuple[Goal, float]:
    """By default a value may differ by half the map's own error, or else by a tenth of the labels' spread."""
    if not isinstance(fitted, HeadMap):
        return "embedding", _EMBEDDING_TOLERANCE
    head = fitted.head
    if head.task != "regression":
        return head.task, 0
    card = head.card
    default = ((card.labels and card.labels.spread) or 0) / 10
    if card.accuracy and card.accuracy.scores.rmse is not None:
        default = card.accuracy.scores.rmse / 2
    return head.task, job.maps[fitted.name].tolerance or default


@dataclass(frozen=True)
class _Sampler:
    """Draws pixels, has workers label them with the exact maps, and hands the result to each map's task."""

    cube: Cube
    maps: Mapping[str, ExactMap]
    sizes: Sizes

    @property
    def _is_clustered(self) -> bool:
        return self.cube.run.grid.pixels > (2**26 if self.cube.store else 2**22)

    def teach(self, lessons: Sequence[Lesson]) -> dict[str, Student]:
        if not lessons:
            return {}
        pixels = self._draw(self.sizes.teaching, np.random.default_rng(0)).assign(ticket=0.0)
        return self._run("distil", pixels, self._request(lessons), [DistilTask(lesson) for lesson in lessons])

    def audit(self, tasks: Sequence[AuditTask]) -> dict[str, Student]:
        """The students look at a larger sample. The exact maps label the plain part of it, and more in their strata.

        Every audit draws the same pixels, so that its finding changes only with them.
        """
        if not tasks:
            return {}
        has_strata = any(len(task.student.strata) for task in tasks)
        room = self.cube.run.grid.pixels * self.cube.mask.share / self.sizes.audit / 2
        density = float(np.clip(room, 1, _MOST_DENSITY)) if has_strata else 1
        rng = np.random.default_rng(1)
        pixels = self._draw(int(self.sizes.audit * density), rng)
        pixels = pixels.assign(ticket=rng.random(len(pixels)) * density)
        students = {task.lesson.name: task.student for task in tasks}
        request = replace(self._request([task.lesson for task in tasks]), students=students, most_density=density)
        return self._run("audit", pixels, request, tasks)

    def _request(self, lessons: Sequence[Lesson]) -> LabelRequest:
        maps = [self.maps[lesson.name] for lesson in lessons]
        return LabelRequest(self.cube.reader, self.cube.mask.files, maps, self.cube.run.job.inference.precision)

    def _draw(self, size: int, rng: np.random.Generator) -> pd.DataFrame:
        grid = self.cube.run.grid
        count = int(size / max(self.cube.mask.share, sampling.SMALLEST_MASK_SHARE))
        clusters = int(np.clip(grid.pixels / 2**20, 100, _CLUSTERS)) if self._is_clustered else None
        return random_pixels(grid, count, clusters, _CLUSTER_REACH, rng)

    def _run(
        self, name: str, pixels: pd.DataFrame, request: LabelRequest, then: Sequence[DistilTask | AuditTask]
    ) -> dict[str, Student]:
        students = {}

        def keep(task: DistilTask | AuditTask, student: Student | None) -> None:
            if student:
                students[task.lesson.name] = student

        tasks = [LabelTask(sample) for sample in sampling.tile_samples(self.cube, self.cube.mask, pixels)]
        step = Step(name, sum(len(task.sample.pixels) for task in tasks), "sampled pixels")
        gather(self.cube.run, step, tasks, request, Step(name, len(then), "students", quiet=True), then, keep)
        return students
