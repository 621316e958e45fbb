"""The maps that are made pixel by pixel: a head's, the embeddings, and either of those in fast mode."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from prestomap.models import gaps
from prestomap.models.encoder import Encoder, Precision
from prestomap.models.fast.inputs import student_inputs
from prestomap.models.fast.student import Guess, Student
from prestomap.models.heads.features import Features
from prestomap.models.heads.head import Head
from prestomap.models.heads.portions import Batch, unlearnt
from prestomap.pipeline.job.layer_names import EMBEDDING
from prestomap.pipeline.methods.pixel.radar import radar_kept
from prestomap.pipeline.methods.protocols import FittedMap, Origin, Pixels
from prestomap.pipeline.storage.layers import Layer, Product
from prestomap.pipeline.storage.products import Values, class_layers, class_values, map_layer

_UNLEARNT_GAP_DISTANCE = 1.1
_LARGEST_INT8 = 127


def batch_of(pixels: Pixels, directions: tuple[str, ...] = ()) -> Batch:
    """Without radar of other directions than these, if any are given. Maps that share one share its encoder pass."""
    whole = pixels.memo.once("batch", lambda: Batch(pixels.series))
    if not directions:
        return whole
    kept = radar_kept(whole.cells, pixels.descending, directions)
    if kept.all():
        return whole
    return pixels.memo.once(
        directions, lambda: Batch(gaps.keep_only(pixels.series, np.broadcast_to(kept, whole.cells.shape)))
    )


def inputs_of_students(pixels: Pixels) -> Features:
    return pixels.memo.once("student inputs", lambda: student_inputs(pixels.series, batch_of(pixels).features))


@dataclass(frozen=True)
class HeadMap(FittedMap):
    name: str
    head: Head
    encoder: Encoder
    made_by: Origin

    @property
    def origin(self) -> Origin:
        return self.made_by

    @cached_property
    def product(self) -> Product:
        name = self.name
        head = self.head
        if head.task == "regression":
            layers = [map_layer(name, "value", "float32", name)]
        else:
            layers = list(class_layers(name, head.classes, head.task == "multilabel", head.thresholds))
        if head.interval:
            layers.append(map_layer(name, "lower", "float32", "lower end of the 90% conformal interval"))
            layers.append(map_layer(name, "upper", "float32", "upper end of the 90% conformal interval"))
        if head.applicability:
            distance = "distance to the nearest label; above 1 is unlike any"
            layers.append(map_layer(name, "dissimilarity", "uint8", distance, scale=0.02))
            layers.append(
                map_layer(name, "applicable", "uint8", "area of applicability", classes=("outside", "inside"))
            )
        return Product(name, head.card.fingerprint, tuple(layers))

    def on(self, precision: Precision, device: str) -> Self:
        return replace(self, encoder=self.encoder.on(precision, device))

    def predict(self, pixels: Pixels) -> Values:
        return self.values(self.outputs(pixels), pixels)

    def outputs(self, pixels: Pixels) -> Features:
        """(pixel, output), and NaN where the head would see nothing."""
        return batch_of(pixels, self.head.card.radar_directions).outputs(self.head, self.encoder)

    def embeddings(self, pixels: Pixels) -> Features | None:
        """Those that the outputs come from, if any."""
        if not self.head.needs_encoder:
            return None
        return batch_of(pixels, self.head.card.radar_directions).embeddings_for(self.head, self.encoder)

    def outputs_from(self, pixels: Pixels, embeddings: Features) -> Features:
        return batch_of(pixels, self.head.card.radar_directions).outputs_from(self.head, embeddings)

    def values(self, outputs: Features, pixels: Pixels) -> Values:
        head = self.head
        batch = batch_of(pixels, head.card.radar_directions)
        bounded = np.full_like(outputs, np.nan)
        lower, upper, distance = np.full((3, len(outputs)), np.nan, np.float32)
        for portion in batch.portions(head):
            rows = portion.rows
            bounded[rows] = head.bounded(outputs[rows])
            if portion.head.interval:
                lower[rows], upper[rows] = portion.head.interval(bounded[rows, 0])
            if portion.head.applicability:
                distance[rows] = portion.head.applicability(portion.features)
        if head.applicability and head.view:
            # A long gap is bridged in the features, so distance alone would not show one that the head has not learnt.
            is_strange = unlearnt(head, batch.cells).any((0, 1))
            distance[is_strange] = np.maximum(distance[is_strange], _UNLEARNT_GAP_DISTANCE)

        values: Values = {"dissimilarity": distance, "applicable": np.where(np.isnan(distance), np.nan, distance <= 1)}
        if head.task == "regression":
            return values | {"value": bounded[:, 0], "lower": lower, "upper": upper}
        value, probability, *_ = self.product.layers
        return values | class_values(value, probability, bounded)


@dataclass(frozen=True)
class EmbeddingMap(FittedMap):
    """Each pixel's embedding as int8 numbers, with the scale that brings them back."""

    recipe: str
    encoder: Encoder
    made_by: Origin

    @property
    def origin(self) -> Origin:
        return self.made_by

    @cached_property
    def product(self) -> Product:
        long_name = "embedding, to be multiplied by embedding_scale"
        features = tuple(range(self.encoder.width))
        numbers = map_layer(
            EMBEDDING, "embedding", "int8", long_name, extra_dim="feature", extra_coords=features, overview=None
        )
        scale = map_layer(EMBEDDING, "scale", "float32", "embedding scale", overview=None)
        return Product(EMBEDDING, self.recipe, (numbers, scale))

    def on(self, precision: Precision, device: str) -> Self:
        return replace(self, encoder=self.encoder.on(precision, device))

    def predict(self, pixels: Pixels) -> Values:
        return self.values(self.outputs(pixels), pixels)

    def outputs(self, pixels: Pixels) -> Features:
        return batch_of(pixels).embeddings(self.encoder)

    def values(self, outputs: Features, pixels: Pixels) -> Values:
        return quantised(outputs)


def quantised(embeddings: Features) -> Values:
    scale = np.maximum(np.abs(embeddings).max(1), np.finfo(np.float32).tiny) / _LARGEST_INT8
    return {"embedding": embeddings / scale[:, None], "scale": scale}


ExactMap = HeadMap | EmbeddingMap


@dataclass(frozen=True)
class FastMap(FittedMap):
    """A student makes the pixels that it is sure of, and passes the others on to the exact map."""

    exact: ExactMap
    student: Student
    precision: Precision = "auto"
    device: str = "cpu"

    @property
    def origin(self) -> Origin:
        return self.exact.origin

    @cached_property
    def product(self) -> Product:
        exact = self.exact.product
        main, *others = exact.layers
        audit = self.student.audit.to_json() if self.student.audit else {}
        marked: Layer = replace(main, attributes={**main.attributes, "approximate": True, "audit": audit})
        made_by = map_layer(exact.name, "model", "uint8", "the model that made the pixel", classes=("exact", "fast"))
        return Product(exact.name, f"{exact.recipe}-{self.student.fingerprint()}", (marked, *others, made_by))

    def on(self, precision: Precision, device: str) -> Self:
        return replace(self, exact=self.exact.on(precision, device), precision=precision, device=device)

    def guess(self, pixels: Pixels) -> Guess:
        head = partial(self.exact.outputs_from, pixels) if isinstance(self.exact, HeadMap) else None
        return self.student(inputs_of_students(pixels), self.precision, self.device, head)

    def predict(self, pixels: Pixels) -> Values:
        guess = self.guess(pixels)
        outputs = guess.outputs
        passed_on = self.student.passes_on(guess)
        if passed_on.any():
            outputs[passed_on] = self.exact.outputs(pixels.only(passed_on))
        values = self.exact.values(outputs, pixels)
        main = values[self.product.layers[0].role]
        is_predicted = np.isfinite(main.reshape(len(pixels), -1)[:, 0])
        return values | {"model": np.where(is_predicted, ~passed_on, np.nan)}
