"""The encoder and a step of pre-training on one GPU, against plain float32 on the same GPU."""

from functools import partial
from typing import Any

import numpy as np
import torch

from prestomap.models.encoder import usable
from prestomap.models.presto.embedder import Embedder
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Series
from prestomap.pipeline.benchmarks.speed.encoder import pretraining_rate
from prestomap.pipeline.benchmarks.speed.peers import PlainEncoder
from prestomap.pipeline.benchmarks.speed.scene import seconds

_PIXELS = 131_072
_PLAIN_BATCH_SIZES = (1024, 4096, 16_384)
_PRETRAINING_BATCH = 4096


@torch.no_grad()
def _plain_rate(weights: Weights, series: Series) -> float:
    """At the batch size that suits it best."""
    plain = PlainEncoder(weights.encoder().to("cuda").eval())

    def embed_all(batch_size: int) -> None:
        for start in range(0, len(series), batch_size):
            inputs = Inputs.of(series[start : start + batch_size], "cuda")
            plain(*plain.tokens(inputs)).cpu()

    return len(series) / min(seconds(partial(embed_all, size), repeats=2) for size in _PLAIN_BATCH_SIZES)


def gpu_rates(weights: Weights, some_series: Series) -> dict[str, Any]:
    """The encoder's rates include the copies to the GPU and back."""
    device = usable("cuda")
    series = some_series[np.arange(_PIXELS) % len(some_series)]
    encoder_rates = {"plain float32": round(_plain_rate(weights, series))}
    for embedder in (Embedder(weights, "float32", device), Embedder(weights, "bfloat16", device)):
        rate = len(series) / seconds(partial(embedder, series), repeats=3)
        encoder_rates[f"prestomap ({embedder.runtime})"] = round(rate)

    batch = Inputs.of(series[:_PRETRAINING_BATCH], device)
    pretraining_rates = {
        "plain float32": round(pretraining_rate(batch, "float32", part_sizes=(1024, 2048, 4096))),
        "prestomap": round(pretraining_rate(batch, "auto", part_sizes=(_PRETRAINING_BATCH,))),
        "prestomap, compiled": round(pretraining_rate(batch, "auto", part_sizes=(_PRETRAINING_BATCH,), is_fused=True)),
    }
    return {
        "name": torch.cuda.get_device_name(),
        "pixels_per_second": encoder_rates,
        "pretraining_samples_per_second": pretraining_rates,
    }
