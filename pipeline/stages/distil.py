"""Fast mode: distil a student for each product, set its threshold, and audit it before any tile is mapped with it."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.heads.features import Features, series_features
from prestomap.models.student import Goal, Student, student_inputs
from prestomap.pipeline.cluster.session import Cluster
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import locate
from prestomap.pipeline.labels.pixels import PIXEL, by_tile, scatter
from prestomap.pipeline.progress import tally
from prestomap.pipeline.scatter import random_points
from prestomap.pipeline.stages.cube import Built, pixel_digests
from prestomap.pipeline.stages.exact import Exact, Model
from prestomap.pipeline.stages.mask import MaskFiles
from prestomap.pipeline.stages.outcome import cause_of
from prestomap.pipeline.stages.plan import Plan
from prestomap.pipeline.stages.series import Place, Reader
from prestomap.pipeline.stores.products import EMBEDDING

log = logging.getLogger(__name__)

_ATTEMPTS = 3
_HELD_OUT_BLOCK = 32
_LEAST_GAIN = 4
# Where every tile would cost too much to read for a sample, it is drawn round this many places.
_CLUSTERS, _CLUSTER_REACH = 1000, 128
_EMBEDDING_TOLERANCE = 0.01


class _Sample(NamedTuple):
    """`table` has each pixel's `order` in the draw, its `cluster`, and whether it is `held` out or for the `audit`."""

    table: pd.DataFrame
    inputs: Features
    exact: dict[str, Features]


def make_students(
    plan: Plan, built: Built, model: Model, recipes: dict[str, str], cluster: Cluster
) -> dict[str, Student]:
    """The audited student of each product that gains by one. Any other is mapped exactly."""
    settings, pixels = plan.job.inference, plan.grid.pixels * built.masks.share
    taught = settings.sample or int(np.clip(pixels / 50, 20_000, 100_000))
    checked = int(max(min(taught / 2, 12_000), 30 / (1 - settings.agreement)))
    if pixels < _LEAST_GAIN * (taught + 2 * checked):
        log.info("map: %.0f pixels are too few to gain from fast mode, so they are mapped exactly", pixels)
        return {}
    state = fingerprint(
        pixel_digests(plan).whole(),
        built.masks.digests and built.masks.digests.whole(),
        sorted(map(str, built.outcome.failed_tiles)),
    )
    students, lessons = {}, {}
    for name, recipe in recipes.items():
        goal, tolerance = _goal(name, model, plan)
        made_from = fingerprint(recipe, tolerance, settings.agreement, taught)
        saved = plan.output.read(file := _file(plan, name))
        held = Student.from_bytes(saved, plan.output.url(file)) if saved else None
        held = held if held and held.about["made_from"] == made_from else None
        if held and held.about["audited"] == state:
            students[name] = held
        else:  # A student whose pixels have changed is audited anew. If it passes, its tiles stand.
            classes = model.heads[name].classes if name in model.heads else ()
            lessons[name] = _Lesson(name, goal, tolerance, classes, settings.agreement, model, made_from, held)

    for attempt in range(_ATTEMPTS):
        if not lessons:
            break
        teaching = attempt > 0 or any(lesson.student is None for lesson in lessons.values())
        table = _draw(
            plan,
            built,
            (taught + checked) * teaching,
            checked / (taught + checked),
            checked,
            [attempt, int(state[:8], 16) * (not teaching)],
        )
        steps = [partial(lesson, attempt) for lesson in lessons.values()]
        for lesson, student in zip(
            list(lessons.values()), _run(plan, built, model, list(lessons), table, steps, cluster), strict=True
        ):
            if student.about["audit"]["lower_bound"] < settings.agreement:
                log.info(
                    "map: the audit of %s missed, with a bound of %.4f",
                    lesson.name,
                    student.about["audit"]["lower_bound"],
                )
                if attempt + 1 < _ATTEMPTS:
                    lessons[lesson.name] = replace(lesson, student=student)
                    continue
            students[lesson.name] = student = replace(student, about=student.about | {"audited": state})
            plan.output.write(_file(plan, lesson.name), student.to_bytes())
            del lessons[lesson.name]

    for name, student in students.items():
        audit = student.about["audit"]
        if audit["lower_bound"] < settings.agreement:
            log.warning(
                "%s: fast mode did not reach an agreement of %g, so it is mapped exactly.", name, settings.agreement
            )
        else:
            log.info(
                "map: fast %s agrees with exact on %.2f%% (at least %.2f%%), and passes %.1f%% on",
                name,
                *(100 * audit[key] for key in ("agreement", "lower_bound", "exact_share")),
            )
    return {name: each for name, each in students.items() if each.about["audit"]["lower_bound"] >= settings.agreement}


def identity(student: Student) -> str:
    return hashlib.sha256(replace(student, about={}).to_bytes()).hexdigest()[:20]


def _file(plan: Plan, name: str) -> str:
    return f"students/{plan.job.period}/{name}.safetensors"


def _goal(name: str, model: Model, plan: Plan) -> tuple[Goal, float]:
    """A value may by default differ by half the map's own error, or where that is unknown, by a tenth of the labels'
    spread.
    """
    if name == EMBEDDING:
        return "embedding", _EMBEDDING_TOLERANCE
    head = model.heads[name]
    if head.task != "regression":
        return head.task, 0
    scores = head.about["accuracy"].get("scores")
    return head.task, plan.job.maps[name].tolerance or (scores["rmse"] / 2 if scores else head.about["spread"] / 10)


def _draw(plan: Plan, built: Built, taught: int, held_share: float, audited: int, seed: list[int]) -> pd.DataFrame:
    """Two independent random samples of the region. Of the first, whole blocks are held out."""
    grid, tables = plan.grid, []
    many = grid.pixels > 2**26 if built.reader.cube else grid.pixels > 2**22
    for audit, wanted in enumerate((taught, audited)):
        rng, count = np.random.default_rng([*seed, audit]), int(wanted / max(built.masks.share, 0.02))
        centres = min(count, int(np.clip(grid.pixels / 2**20, 100, _CLUSTERS))) if many else count
        cluster, (lon, lat) = np.arange(count) % max(centres, 1), random_points(grid.region, centres, rng).T
        epsg, east, north = (each[cluster] for each in locate(lon, lat, grid.epsg))
        if many:
            east, north = np.array([east, north]) + rng.integers(-_CLUSTER_REACH, _CLUSTER_REACH, (2, count))
        block = scatter(*((cluster, cluster) if many else (east // _HELD_OUT_BLOCK, north // _HELD_OUT_BLOCK)))
        columns = dict(zip(PIXEL, (epsg, east, north), strict=True)) | {"cluster": cluster, "audit": bool(audit)}
        tables.append(pd.DataFrame(columns | {"held": block % 1000 < 1000 * held_share})[grid.holds(epsg, east, north)])
    return pd.concat(tables, ignore_index=True).reset_index(names="order")


def _run(
    plan: Plan,
    built: Built,
    model: Model,
    names: list[str],
    table: pd.DataFrame,
    steps: Sequence[Callable[..., Student]],
    cluster: Cluster,
) -> list[Student]:
    tiles = {
        tile: own
        for tile, own in by_tile(table, plan.grid)
        if built.masks.any(tile) and tile not in built.outcome.failed_tiles
    }

    def work() -> Iterator[tuple[Place, pd.DataFrame]]:
        for block in plan.grid.blocks_holding(tiles):
            yield from (
                (built.reader.place(patch, units), tiles[patch.tile])
                for patch, units in plan.units.of_block(block, tiles)
            )

    with tally("distil", sum(map(len, tiles.values())), "sampled pixels") as done:
        arguments = built.reader, built.masks.files, cluster.share(model), names
        results = cluster.gather(
            _label_exactly, work(), *arguments, then=steps, done=lambda item: done.add(made=len(item[1]))
        )
    for result in results:
        if isinstance(result, BaseException):
            raise UnfinishedError(f"Fast mode's sample failed: {cause_of(result)}. Run the job again.")
    return [result for result in results if isinstance(result, Student)]


def _label_exactly(
    work: tuple[Place, pd.DataFrame], reader: Reader, masks: MaskFiles, model: Model, names: list[str]
) -> _Sample | None:
    place, table = work
    table = table[
        place.patch.tile.box.pick(masks.pixels(place.patch), table["east"].to_numpy(), table["north"].to_numpy())
    ]
    if table.empty:
        return None
    series = reader.read(place, table["east"].to_numpy(), table["north"].to_numpy()).series()
    if not (seen := reader.observed_months(series) > 0).any():
        return None
    features = series_features(series := series[seen])
    return _Sample(table[seen], student_inputs(series, features), Exact(model)(series, features, names))


@dataclass(frozen=True)
class _Lesson:
    name: str
    goal: Goal
    tolerance: float
    classes: tuple[str, ...]
    agreement: float
    model: Model
    made_from: str
    student: Student | None

    def __call__(self, attempt: int, *tiles: _Sample | None) -> Student:
        """Each attempt has a fresh sample, and allows half as much disagreement as the one before."""
        parts, precision = [each for each in tiles if each], self.model.precision
        table = (
            pd.concat([each.table for each in parts], ignore_index=True).sort_values("order")
            if parts
            else pd.DataFrame({"audit": [], "held": []}, dtype=bool)
        )
        taught, held, audited = (
            table.index[rows]
            for rows in (~table["audit"] & ~table["held"], ~table["audit"] & table["held"], table["audit"])
        )
        teaching = self.student is None or attempt > 0
        if not len(audited) or (teaching and not (len(taught) and len(held))):
            return Student(
                self.goal, self.tolerance, {}, about={"made_from": self.made_from, "audit": {"lower_bound": 0}}
            )
        inputs, exact = np.vstack([each.inputs for each in parts]), np.vstack([each.exact[self.name] for each in parts])
        student = self.student
        if student is None or not student.arrays:
            student = Student.distil(self.goal, self.tolerance, inputs[taught], exact[taught], precision)
        if teaching:
            # Short of the target by the audit's own margin, and by as much again for the luck of two samples.
            target = 1 - self.agreement
            allowed = max(target - 3 * (target / len(audited)) ** 0.5, target / 4) / 2**attempt
            student = student.calibrated(inputs[held], exact[held], allowed, precision)
        clusters: NDArray[Any] = table["cluster"][audited].to_numpy()
        audit = student.audit(inputs[audited], exact[audited], clusters, self.classes, precision)
        return replace(student, about={"made_from": self.made_from, "audit": audit | {"target": self.agreement}})
