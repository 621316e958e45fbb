"""The encoder, and a step of pre-training, against plain float32 on one core."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from prestomap.models.modules import Precision, mixed
from prestomap.models.presto import objective
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.decoder import Autoencoder
from prestomap.models.presto.embedder import Embedder
from prestomap.models.presto.masking import Draws, hide
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Series
from prestomap.pipeline.benchmarks.speed.peers import Peer, installed_peers
from prestomap.pipeline.benchmarks.speed.scene import seconds

_PEER_BATCH_SIZES = (8, 16, 32, 64, 512)
_PEER_PIXELS = 512
_PRETRAINING_BATCH = 256


@torch.no_grad()
def encoder_rates(weights: Weights, series: Series) -> dict[str, Any]:
    """Pixels a second. A peer that is not installed is left out."""
    inputs = Inputs.of(series[:_PEER_PIXELS])
    peer_rates = {name: _best_rate(peer, inputs) for name, peer in installed_peers(weights, inputs).items()}

    in_torch = Embedder(weights, "float32", compiled=False)
    default = Embedder(weights)
    our_rates = {}
    for embedder in (in_torch, Embedder(weights, "float32"), default):
        our_rates[_name(embedder)] = len(series) / seconds(partial(embedder, series), repeats=2)
    rate = our_rates[_name(default)]

    cosines = torch.cosine_similarity(torch.tensor(default(series)), torch.tensor(in_torch(series)))
    return {
        "pixels_per_second": {name: round(pixels) for name, pixels in (peer_rates | our_rates).items()},
        "ratios": {name: round(rate / peer_rate, 2) for name, peer_rate in peer_rates.items()},
        "lowest_cosine": round(float(cosines.min()), 6),
    }


def _name(embedder: Embedder) -> str:
    return f"prestomap ({embedder.runtime})"


def _best_rate(peer: Peer, inputs: Inputs) -> float:
    """At the batch size that suits the peer best."""

    def embed_all(batch_size: int) -> None:
        for start in range(0, _PEER_PIXELS, batch_size):
            peer(inputs.take(slice(start, start + batch_size)))

    times = [seconds(partial(embed_all, size), repeats=2) for size in _PEER_BATCH_SIZES]
    return _PEER_PIXELS / min(times)


def pretraining_rates(series: Series) -> dict[str, Any]:
    """Samples a second through masking, both passes and the update, for the published size."""
    inputs = Inputs.of(series[:_PRETRAINING_BATCH])
    plain = pretraining_rate(inputs, "float32", part_sizes=(16, 64, 256))
    ours = pretraining_rate(inputs, "auto", part_sizes=(64,))
    return {
        "samples_per_second": {"plain float32": round(plain), "prestomap": round(ours)},
        "ratio": round(ours / plain, 2),
    }


def pretraining_rate(inputs: Inputs, precision: Precision, part_sizes: Sequence[int], is_fused: bool = False) -> float:
    """With the batch cut into parts of whichever size is fastest."""
    device = inputs.values.device
    model = Autoencoder(EncoderConfig()).to(device)
    if is_fused:
        model.fuse()
    optimiser = objective.adamw(model, 1e-3, 0.05)
    samples, months = inputs.landcover.shape

    def step(part_size: int) -> None:
        optimiser.zero_grad()
        hidden = hide(inputs.present(), months, Draws(torch.Generator(device), len(inputs.values)))
        batch = objective.Masked.of(inputs, hidden)
        for start in range(0, samples, part_size):
            part = batch.take(slice(start, start + part_size))
            with mixed(precision, device):
                loss = (part.errors(model) * objective.loss_weights(batch.targets())).sum()
            loss.backward()
        optimiser.step()
        loss.item()  # Waits for a GPU.

    times = [seconds(partial(step, size), repeats=3) for size in part_sizes]
    return samples / min(times)
