"""The exact model: the encoder, and what each product makes of its embeddings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from prestomap.models.heads.features import Features
from prestomap.models.heads.head import Head
from prestomap.models.modules import Precision
from prestomap.models.presto.embed import Embedder
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Series
from prestomap.pipeline.stores.products import EMBEDDING


@dataclass(frozen=True)
class Model:
    weights: Weights
    precision: Precision
    heads: Mapping[str, Head]


class Exact:
    def __init__(self, model: Model, device: str = "cpu") -> None:
        self.model, self.embed = model, Embedder(model.weights, model.precision, device)
        self._own = {
            name: Embedder(head.encoder, model.precision, device) for name, head in model.heads.items() if head.encoder
        }

    def __call__(self, series: Series, features: Features, names: Collection[str]) -> dict[str, Features]:
        """Each product's (pixel, output), from one pass of the encoder and one more for each fine-tuned head."""
        outputs = {
            name: self.model.heads[name].predict(self._own[name](series), features)
            for name in names
            if name in self._own
        }
        if shared := [name for name in names if name not in self._own]:
            embeddings = self.embed(series)
            outputs |= {
                name: embeddings if name == EMBEDDING else self.model.heads[name].predict(embeddings, features)
                for name in shared
            }
        return outputs
