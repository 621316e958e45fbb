"""What workers do for fast mode: label a sample with the exact model, teach a student on it, and audit that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from prestomap.models.card import Audit
from prestomap.models.encoder import Precision
from prestomap.models.fast import audit, tuning
from prestomap.models.fast.student import Examples, Goal, Guess, Student
from prestomap.models.fast.tuning import Checked, Promise
from prestomap.models.heads.features import Features
from prestomap.pipeline.cube.mask import MaskFiles
from prestomap.pipeline.cube.sampling import TileSample
from prestomap.pipeline.cube.series import CubeReader
from prestomap.pipeline.methods.pixel.maps import ExactMap, FastMap, HeadMap, inputs_of_students
from prestomap.pipeline.methods.protocols import Pixels
from prestomap.pipeline.runtime.task import Task


@dataclass(frozen=True)
class LabelRequest:
    """The maps to label with, and for an audit their `students`.

    A pixel is labelled if its `ticket` is below the density at which it is to be drawn. That is 1, or in a student's
    stratum up to `most_density`.
    """

    reader: CubeReader
    masks: MaskFiles
    maps: Sequence[ExactMap]
    precision: Precision
    students: Mapping[str, Student] = field(default_factory=dict)
    most_density: float = 1


class Labelled(NamedTuple):
    """`table` has each pixel's `order` in the draw, `cluster` and `weight`. The mappings are by map.

    For teaching it has `inputs` and the heads' `embeddings`, and for an audit `guesses`.
    """

    table: pd.DataFrame
    exact: Mapping[str, Features]
    inputs: Features
    embeddings: Mapping[str, Features | None]
    guesses: Mapping[str, Guess]


@dataclass(frozen=True)
class LabelTask(Task[LabelRequest, Labelled | None]):
    sample: TileSample

    def describe(self, result: str) -> str:
        return f"Fast mode's sample of {self.sample.tile}"

    def units(self, results: Sequence[str]) -> int:
        return len(self.sample.pixels) if results else 0

    def run(self, shared: LabelRequest) -> Labelled | None:
        sampled = self.sample.read(shared.reader, shared.masks)
        if sampled is None:
            return None
        table = sampled.pixels
        east, north = table[["east", "north"]].to_numpy(np.int64).T
        pixels = Pixels(shared.reader, self.sample.tile, east, north, sampled.data.series(), sampled.data.descending)
        maps = {fitted.product.name: fitted.on(shared.precision, "cpu") for fitted in shared.maps}
        guesses = {}
        density = np.ones(len(table))
        for name, student in shared.students.items():
            guesses[name] = FastMap(maps[name], student, shared.precision).guess(pixels)
            density = np.maximum(density, tuning.densities(student, guesses[name]).clip(max=shared.most_density))
        is_chosen = (table["ticket"].to_numpy() < density) & (shared.reader.observed_months(pixels.series) > 0)
        if not is_chosen.any():
            return None

        chosen = pixels.only(is_chosen)
        table = table.assign(weight=1 / density)[is_chosen]
        exact = {name: fitted.outputs(chosen) for name, fitted in maps.items()}
        if guesses:
            guesses = {name: Guess(*(part[is_chosen] for part in guess)) for name, guess in guesses.items()}
            return Labelled(table, exact, np.empty((0, 0), np.float32), {}, guesses)
        embeddings = {name: fitted.embeddings(chosen) for name, fitted in maps.items() if isinstance(fitted, HeadMap)}
        return Labelled(table, exact, inputs_of_students(chosen), embeddings, {})


@dataclass(frozen=True)
class Lesson:
    """What one map's student is to learn, in so many `steps` of training, and to promise."""

    name: str
    goal: Goal
    tolerance: float
    classes: tuple[str, ...]
    thresholds: Features | None
    promise: Promise
    precision: Precision
    months: int
    steps: int
    fingerprint: str


class _Sample(NamedTuple):
    """The pixels that one map has, in the order of the draw. The table's index is the row in the joined tiles."""

    tiles: list[Labelled]
    table: pd.DataFrame

    @classmethod
    def of(cls, name: str, labelled: Sequence[Labelled | None]) -> "_Sample | None":
        tiles = [tile for tile in labelled if tile]
        if not tiles:
            return None
        table = pd.concat([tile.table for tile in tiles], ignore_index=True)
        is_mapped = np.concatenate([np.isfinite(tile.exact[name][:, 0]) for tile in tiles])
        return cls(tiles, table[is_mapped].sort_values("order")) if is_mapped.any() else None

    def joined(self, parts: Sequence[Features]) -> Features:
        return np.asarray(np.concatenate(parts)[self.table.index])


@dataclass(frozen=True)
class DistilTask(Task[Sequence[Labelled | None], Student | None]):
    lesson: Lesson

    def describe(self, result: str) -> str:
        return f"Teaching fast mode {self.lesson.name}"

    def run(self, shared: Sequence[Labelled | None]) -> Student | None:
        """None if the sample has no pixels to learn from."""
        lesson = self.lesson
        sample = _Sample.of(lesson.name, shared)
        if sample is None:
            return None
        embeddings = [part for tile in sample.tiles if (part := tile.embeddings.get(lesson.name)) is not None]
        examples = Examples(
            inputs=sample.joined([tile.inputs for tile in sample.tiles]),
            exact=sample.joined([tile.exact[lesson.name] for tile in sample.tiles]),
            embeddings=sample.joined(embeddings) if embeddings else None,
            months=lesson.months if embeddings or lesson.goal == "embedding" else 0,
        )
        student = Student.distil(
            lesson.goal, lesson.tolerance, examples, lesson.precision, lesson.steps, lesson.thresholds
        )
        # Through the same head, its outputs are spread as the exact ones are.
        outputs = examples.exact if student.is_for_a_head else student(examples.inputs, lesson.precision).outputs
        return replace(tuning.with_strata(student, outputs, lesson.promise), lesson_fingerprint=lesson.fingerprint)


@dataclass(frozen=True)
class AuditTask(Task[Sequence[Labelled | None], Student]):
    lesson: Lesson
    student: Student

    def describe(self, result: str) -> str:
        return f"The audit of fast {self.lesson.name}"

    def run(self, shared: Sequence[Labelled | None]) -> Student:
        lesson = self.lesson
        sample = _Sample.of(lesson.name, shared)
        if sample is None:
            return replace(self.student, audit=Audit(target=lesson.promise.agreement))
        guesses = [tile.guesses[lesson.name] for tile in sample.tiles]
        checked = Checked(
            Guess(*map(sample.joined, zip(*guesses, strict=True))),
            sample.joined([tile.exact[lesson.name] for tile in sample.tiles]),
            sample.table["weight"].to_numpy(),
            sample.table["cluster"].to_numpy(),
        )
        return audit.audited(self.student, checked, lesson.classes, lesson.promise)
