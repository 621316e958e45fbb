"""What a worker does to fit a METEOR map, once its examples have been read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models.card import Adaptation, ModelCard
from prestomap.models.encoder import Precision
from prestomap.models.meteor import change
from prestomap.models.meteor.adapt import UNLABELLED, Adapted, Meteor
from prestomap.models.meteor.occlusion import occlusion
from prestomap.models.meteor.weights import MeteorWeights
from prestomap.pipeline.cube.chips import centred, cut
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import PIXEL, Box
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.methods.meteor.examples import Example
from prestomap.pipeline.runtime.devices import Gpu, device_of
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage.label_places import write_places

_MOST_EXPLAINED = 6
_MOST_RECALLED = 256
_STEPS = (20, 60, 180)
# The share of each class's own examples that is enough, and that below which no map is made.
LEARNT = 0.9
_UNLEARNT = 0.7
# A pixel has moved as the examples did if it went more than this share of their way, and has not if less than that.
_MOVED = 0.6
_UNMOVED = 0.4


class _Chips(NamedTuple):
    """(band, y, x) images, each with a class or (y, x) class indices. A change has its examples' typical `shift`."""

    images: list[NDArray[np.float32]]
    labels: list[Any]
    shift: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class AdaptTask(Task[Sequence[Example], None]):
    """One map's adapted network. `labelled` has all its labelled pixels, of which the examples are a few."""

    name: str
    spec: Map
    weights: MeteorWeights
    precision: Precision
    labelled: pd.DataFrame
    card: ModelCard
    file: str
    gpu: Gpu | None

    def describe(self, result: str) -> str:
        return f"Adapting {self.name}"

    def run(self, shared: Sequence[Example]) -> None:
        examples = sorted((example for example in shared if example.is_usable), key=lambda example: example.order)
        self._check_every_class(shared, examples)
        places = {"pixels": self.labelled[PIXEL].to_numpy(np.int64)}
        if examples:
            adapted = self._adapted(examples, unusable=len(shared) - len(examples))
            places |= self._pictures(adapted, examples)
        else:
            adapted = Adapted(self.weights, self.card, ())
        with self.recorded.writing() as writer:
            write_places(writer, self.card.fingerprint, places)
            writer.write(self.file, adapted.to_bytes())

    def _check_every_class(self, read: Sequence[Example], usable: Sequence[Example]) -> None:
        hidden = {example.value for example in read} - {example.value for example in usable}
        if hidden:
            when = " or ".join(", ".join(map(str, months)) for months in self.spec.image_months)
            raise JobError(
                f"maps.{self.name}: no chip of the class {min(hidden)} is usable: in {when}, cloud or a lack of scenes "
                "hides them all. Choose other months, name fewer `bands`, or add labels."
            )

    def _adapted(self, examples: Sequence[Example], unusable: int) -> Adapted:
        """Adapted for longer and longer, until it knows its own examples. One that does not would map noise."""
        chips = self._chips(examples)
        images = np.stack(chips.images)
        labels = np.stack(chips.labels)
        meteor = Meteor(self.weights, self.precision, device_of(self.gpu))
        attempts = (self.spec.steps,) if self.spec.steps else _STEPS
        for steps in attempts:
            adapted = meteor.fit(images, labels, None, self.card.classes, steps=steps, step_size=self.spec.step_size)
            recall, worst_class = self._worst_recall(adapted, images, labels)
            if recall >= LEARNT:
                break
        if recall < _UNLEARNT:
            raise JobError(
                f"maps.{self.name}: after {steps} steps METEOR knows only {recall:.0%} of its own examples of "
                f"{worst_class}, so a map would be noise. Check the labels, or use a larger `chip`, more `steps` or "
                "better `weights`."
            )
        adaptation = Adaptation(
            bands=self.weights.bands,
            chip=self.spec.side,
            steps=steps,
            recall=round(recall, 3),
            examples=pd.Series([example.value for example in examples]).value_counts().sort_index().to_dict(),
            unusable=unusable,
        )
        adapted.card = self.card.replace(adaptation=adaptation)
        adapted.extras = {} if chips.shift is None else {"shift": chips.shift}
        return adapted

    def _worst_recall(self, adapted: Adapted, images: NDArray[np.float32], labels: NDArray[Any]) -> tuple[float, str]:
        classes = self.card.classes
        rows = np.random.default_rng(0).permutation(len(images))[:_MOST_RECALLED]
        truth = labels[rows] if labels.ndim > 1 else np.array([classes.index(name) for name in labels[rows]])
        predicted = adapted.outputs(images[rows]).argmax(1)
        present = [(index, name) for index, name in enumerate(classes) if index in truth]
        return min((float((predicted[truth == index] == index).mean()), name) for index, name in present)

    def _chips(self, examples: Sequence[Example]) -> _Chips:
        if self.spec.task == "change":
            return self._chips_of_states(examples)
        if self.spec.task != "segmentation":
            return _Chips([self._own_chip(example) for example in examples], [example.value for example in examples])
        chips = _Chips([], [])
        for example in examples:
            for crop in self._crops(example):
                image = cut(example.images[0], self._box(example), crop)
                chips.images.append(image)
                chips.labels.append(np.where(np.isnan(image[0]), UNLABELLED, self._drawn(example, crop)))
        return chips

    def _box(self, example: Example) -> Box:
        """That of its images."""
        return self._crops(example)[0].padded(self.spec.side // 4)

    def _crops(self, example: Example) -> list[Box]:
        """The chip itself, and four beside it, so that nothing is learnt from being in the middle."""
        step = self.spec.side // 4
        moves = ((0, 0), (step, step // 2), (-step // 2, step), (-step, -step // 2), (step // 2, -step))
        return [centred(example.east + east, example.north + north, self.spec.side) for east, north in moves]

    def _own_chip(self, example: Example) -> NDArray[np.float32]:
        """In its last clear month."""
        chips = cut(example.images, self._box(example), self._crops(example)[0])
        middle = self.spec.side // 2
        return np.asarray(chips[np.isfinite(chips[:, 0, middle, middle])][-1])

    def _drawn(self, example: Example, crop: Box) -> NDArray[Any]:
        """(y, x): the classes of all the labelled pixels in a chip."""
        epsg, east, north = self.labelled[PIXEL].to_numpy(np.int64).T
        inside = (epsg == example.epsg) & crop.holds(east, north)
        drawn = np.full(crop.shape, UNLABELLED)
        drawn[crop.cells(east[inside], north[inside])] = self.labelled["value"][inside].map(self.card.classes.index)
        return drawn

    def _chips_of_states(self, examples: Sequence[Example]) -> _Chips:
        """What moved as the examples did is "after" in the later months.

        What did not is "before" in all of them, so that the season alone is no change.
        """
        first_after = len(self.spec.image_months[0])
        middle = self.spec.side // 2 + self.spec.side // 4
        shifts = [
            change.shift(*np.split(change.comparable(example.images, self.weights.bands), [first_after]))
            for example in examples
        ]
        typical = np.median([shift[:, middle, middle] for shift in shifts], axis=0)
        chips = _Chips([], [], typical)
        for example, shift in zip(examples, shifts, strict=True):
            share = change.share_of(shift, typical)
            for month, image in enumerate(example.images):
                states = np.select([share > _MOVED, share < _UNMOVED], [int(month >= first_after), 0], UNLABELLED)
                drawn = np.where(np.isnan(image[0]), UNLABELLED, states).astype(np.float32)
                for crop in self._crops(example):
                    chips.images.append(cut(image, self._box(example), crop))
                    chips.labels.append(cut(drawn, self._box(example), crop))
        return chips

    def _pictures(self, adapted: Adapted, examples: Sequence[Example]) -> dict[str, NDArray[Any]]:
        """For the report: a chip of each of the first classes in colour, and its occlusion sensitivity."""
        bands = self.weights.bands
        colours = [bands.index(band) if band in bands else 0 for band in ("B04", "B03", "B02")]
        pictures = {}
        for index, name in enumerate(self.card.classes[:_MOST_EXPLAINED]):
            example = next((example for example in examples if example.value == name), None)
            if example:
                chip = self._own_chip(example)
                pictures[f"chip{index}"] = chip[colours]
                pictures[f"occlusion{index}"] = occlusion(adapted, chip, name)
        return pictures
