"""Deal samples out to a head and its alternatives, each as its own view shows them. Every prediction goes this way."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from prestomap.models import gaps
from prestomap.models.encoder import Encoder, embed_samples
from prestomap.models.errors import ModelError
from prestomap.models.gaps import SELDOM, Cells, View
from prestomap.models.heads.features import Features, sample_features
from prestomap.models.heads.head import Head
from prestomap.models.presto.embed import PrestoEncoder, as_presto
from prestomap.models.series import Samples, series_of


def unlearnt(head: Head, cells: Cells, share: float = SELDOM) -> Cells:
    """The cells of each sample's long gaps that the head which predicts it has not learnt to do without."""
    views = head.views(cells.shape[1])
    nearest = gaps.nearest(cells, [view.visible for view in views])
    unlearnt_cells = np.zeros_like(cells)
    for index, view in enumerate(views):
        unlearnt_cells |= view.unlearnt(cells, share) & (nearest == index)
    return unlearnt_cells


@dataclass(frozen=True)
class Portion:
    """The rows of a batch that one head predicts."""

    head: Head
    view: View
    rows: NDArray[np.intp]
    features: Features


@dataclass(frozen=True)
class _Embeddings:
    """A batch's embeddings by one encoder under one view. Only the rows that are `done` hold any."""

    encoder: Encoder
    values: Features
    done: NDArray[np.bool_]


class Batch:
    """Samples that several heads may predict. Nothing that two of them share is computed twice."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        # Each entry holds the object whose id is its key, so that the id is not used again.
        self._embeddings: dict[tuple[int, bytes], _Embeddings] = {}
        self._portions: dict[int, tuple[Head, list[Portion]]] = {}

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
            self.check_extra_variables(head)
            self._portions[id(head)] = head, self._deal(head)
        return self._portions[id(head)][1]

    def outputs(self, head: Head, encoder: Encoder) -> Features:
        """(sample, output), and NaN for a sample that is in no portion."""
        return self.outputs_from(head, self.embeddings_for(head, encoder))

    def embeddings_for(self, head: Head, encoder: Encoder) -> Features:
        """(sample, width), as the head sees each sample, and NaN for one that is in no portion."""
        parts = [(portion.rows, self._portion_embeddings(portion, encoder)) for portion in self.portions(head)]
        width = parts[0][1].shape[1] if parts else encoder.width
        embeddings = np.full((len(self), width), np.nan, np.float32)
        for rows, values in parts:
            embeddings[rows] = values
        return embeddings

    def outputs_from(self, head: Head, embeddings: Features) -> Features:
        """The `outputs`, for those embeddings or for a guess at them."""
        outputs = np.full((len(self), len(head.classes) or 1), np.nan, np.float32)
        for portion in self.portions(head):
            outputs[portion.rows] = portion.head.predict(embeddings[portion.rows], portion.features)
        return outputs

    def embeddings(self, encoder: Encoder) -> Features:
        """With nothing hidden."""
        return self._embedded(np.arange(len(self)), None, encoder)

    def check_extra_variables(self, head: Head) -> None:
        fitted = head.card.extra_variables
        given = series_of(self.samples).extra_variables
        if given != fitted:
            raise ModelError(
                f"This head was fitted with the extra variables {list(fitted)}, and the samples have {list(given)}. "
                "Give it the same, or fit another."
            )

    def _deal(self, head: Head) -> list[Portion]:
        heads = (head, *head.alternatives)
        views = head.views(self.cells.shape[1])
        nearest = gaps.nearest(self.cells, [view.visible for view in views])
        portions = []
        for index, view in enumerate(views):
            is_observed = gaps.has_any(self.cells, gaps.telling(view.visible))
            rows = np.flatnonzero((nearest == index) & is_observed)
            if len(rows):
                portions.append(Portion(heads[index], view, rows, self._features(view, rows)))
        return portions

    def _take(self, rows: NDArray[np.intp]) -> Samples:
        return self.samples if len(rows) == len(self) else self.samples[rows]

    def _loses_a_cell(self, view: View, rows: NDArray[np.intp]) -> Cells:
        return gaps.has_any(self.cells, ~view.visible)[rows]

    def _loses_steps(self, view: View) -> bool:
        return bool(view.steps < self.cells.shape[1])

    def _features(self, view: View, rows: NDArray[np.intp]) -> Features:
        if self._loses_steps(view) or self._loses_a_cell(view, rows).any():
            return sample_features(view.show(self._take(rows)))
        return self.features if len(rows) == len(self) else self.features[rows]

    def _portion_embeddings(self, portion: Portion, encoder: Encoder) -> Features:
        rows = portion.rows
        view = portion.view
        if not portion.head.needs_encoder:
            return np.empty((len(rows), 0), np.float32)
        if portion.head.finetuned:
            finetuned = as_presto(encoder).with_weights(portion.head.finetuned)
            return embed_samples(finetuned, view.show(self._take(rows)))
        # Presto takes no notice of empty steps at the end. Another encoder may.
        if self._loses_steps(view) and not isinstance(encoder, PrestoEncoder):
            return self._embedded(rows, view, encoder)

        changed = self._loses_a_cell(view, rows)
        if not changed.any():
            return self._embedded(rows, None, encoder)
        if changed.all():
            return self._embedded(rows, view, encoder)
        of_changed = self._embedded(rows[changed], view, encoder)
        embeddings = np.empty((len(rows), of_changed.shape[1]), np.float32)
        embeddings[changed] = of_changed
        embeddings[~changed] = self._embedded(rows[~changed], None, encoder)
        return embeddings

    def _embedded(self, rows: NDArray[np.intp], view: View | None, encoder: Encoder) -> Features:
        """An encoder meets each sample once for each view."""
        key = id(encoder), view.visible.tobytes() if view else b""
        due = rows
        if key in self._embeddings:
            due = rows[~self._embeddings[key].done[rows]]
        if len(due):
            samples = self._take(due)
            fresh = embed_samples(encoder, view.show(samples) if view else samples)
            if key not in self._embeddings:
                values = np.empty((len(self), fresh.shape[1]), np.float32)
                self._embeddings[key] = _Embeddings(encoder, values, np.zeros(len(self), bool))
            self._embeddings[key].values[due] = fresh
            self._embeddings[key].done[due] = True
        return self._embeddings[key].values[rows]
