"""Deal samples out to a head and its alternatives, each as its own view shows them. Every prediction goes this way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from prestomap.models import gaps
from prestomap.models.gaps import INPUTS, SELDOM, Cells, View
from prestomap.models.heads.features import Features, sample_features
from prestomap.models.heads.head import Head
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Images, Series

Samples = Series | Images
# The embeddings of some samples: by a fine-tuned encoder, or if that is None by the shared one.
Embed = Callable[[Samples, Weights | None], Features]


def views_of(head: Head, steps: int) -> list[View]:
    """Its own, then its alternatives'. Of a head of format 1, only the channels are known."""
    if head.view:
        return [each.view for each in (head, *head.alternatives) if each.view]
    visible = np.zeros((len(INPUTS), steps), bool)
    visible[head.about["channels"]] = True
    visible[-1] = True
    gap_shares = np.zeros(visible.shape, np.float32)
    gap_shares[-1] = 1
    return [View(visible, gap_shares)]


def unlearnt(head: Head, cells: Cells, share: float = SELDOM) -> Cells:
    """The cells of each sample's long gaps that the head which predicts it has not learnt to do without."""
    views = views_of(head, cells.shape[1])
    nearest = gaps.nearest(cells, [view.visible for view in views])
    found = np.zeros_like(cells)
    for index, view in enumerate(views):
        found |= view.unlearnt(cells, share) & (nearest == index)
    return found


@dataclass(frozen=True)
class Portion:
    """The rows of a batch that one head predicts."""

    head: Head
    view: View
    rows: NDArray[np.intp]
    features: Features


class Batch:
    """Samples that several heads may predict. Nothing that two of them share is computed twice."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self._embeddings: dict[bytes, tuple[Features, Cells]] = {}
        self._portions: dict[int, list[Portion]] = {}

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def cells(self) -> Cells:
        return gaps.observed(self.samples)

    @cached_property
    def features(self) -> Features:
        return sample_features(self.samples)

    def portions(self, head: Head) -> list[Portion]:
        """A sample is in none if the head would see no observation of it."""
        if id(head) not in self._portions:
            self._portions[id(head)] = self._deal(head)
        return self._portions[id(head)]

    def _deal(self, head: Head) -> list[Portion]:
        views = views_of(head, self.cells.shape[1])
        nearest = gaps.nearest(self.cells, [view.visible for view in views])
        portions = []
        for index, (each, view) in enumerate(zip((head, *head.alternatives), views, strict=True)):
            rows = np.flatnonzero((nearest == index) & gaps.has_any(self.cells, gaps.telling(view.visible)))
            if len(rows):
                portions.append(Portion(each, view, rows, self._features(view, rows)))
        return portions

    def outputs(self, head: Head, embed: Embed) -> Features:
        """(sample, output), and NaN for a sample that is in no portion."""
        outputs = np.full((len(self), len(head.classes) or 1), np.nan, np.float32)
        for portion in self.portions(head):
            outputs[portion.rows] = portion.head.predict(self._shown_embeddings(portion, embed), portion.features)
        return outputs

    def embeddings(self, embed: Embed) -> Features:
        """With nothing hidden."""
        return self._embedded(np.arange(len(self)), None, embed)

    def _take(self, rows: NDArray[np.intp]) -> Samples:
        return self.samples if len(rows) == len(self) else self.samples[rows]

    def _loses_a_cell(self, view: View, rows: NDArray[np.intp]) -> Cells:
        return gaps.has_any(self.cells, ~view.visible)[rows]

    def _features(self, view: View, rows: NDArray[np.intp]) -> Features:
        if view.steps < self.cells.shape[1] or self._loses_a_cell(view, rows).any():
            return sample_features(view.show(self._take(rows)))
        return self.features if len(rows) == len(self) else self.features[rows]

    def _shown_embeddings(self, portion: Portion, embed: Embed) -> Features:
        rows = portion.rows
        if portion.head.encoder:
            return embed(portion.view.show(self._take(rows)), portion.head.encoder)
        changed = self._loses_a_cell(portion.view, rows)
        if changed.all() or not changed.any():
            return self._embedded(rows, portion.view if changed.any() else None, embed)
        shown = self._embedded(rows[changed], portion.view, embed)
        embeddings = np.empty((len(rows), shown.shape[1]), np.float32)
        embeddings[changed] = shown
        embeddings[~changed] = self._embedded(rows[~changed], None, embed)
        return embeddings

    def _embedded(self, rows: NDArray[np.intp], view: View | None, embed: Embed) -> Features:
        """By the shared encoder, which meets each sample once for each view."""
        key = view.visible.tobytes() if view else b""
        due = rows[~self._embeddings[key][1][rows]] if key in self._embeddings else rows
        if len(due):
            fresh = embed(view.show(self._take(due)) if view else self._take(due), None)
            if key not in self._embeddings:
                self._embeddings[key] = np.empty((len(self), fresh.shape[1]), np.float32), np.zeros(len(self), bool)
            embeddings, done = self._embeddings[key]
            embeddings[due] = fresh
            done[due] = True
        return self._embeddings[key][0][rows]
