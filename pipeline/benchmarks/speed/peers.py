"""Other ways to run Presto's encoder, which ours is timed against."""

import importlib.util
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.embedder import TOKENS_PER_THREAD, packed_batches
from prestomap.models.presto.encoder import Encoder
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights

# Embeds a batch. Only its time matters.
Peer = Callable[[Inputs], object]

_NOVEMBER = 10


class PlainEncoder(nn.Module):
    """The encoder's blocks as they are written down: every token through every layer, with gaps masked."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        for block in self.encoder.blocks:
            tokens = block(tokens, real)
        embedding: Tensor = self.encoder.norm((tokens * real[..., None]).sum(1) / real.sum(1, keepdim=True))
        return embedding

    def tokens(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        present = inputs.present()
        slots = present.any(0).nonzero()[:, 0].expand(len(present), -1)
        return self.encoder.tokenise(inputs, slots), present.gather(1, slots)


class _PooledBlocks(nn.Module):
    """The graph that prestomap gives torch: no masks, and the mean taken before the last layer."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor) -> Tensor:
        return self.encoder.of_tokens(tokens)


def installed_peers(weights: Weights, example: Inputs) -> dict[str, Peer]:
    plain = PlainEncoder(weights.encoder().eval())
    peers: dict[str, Peer] = {"plain float32": lambda batch: plain(*plain.tokens(batch))}
    if _is_installed("rslearn") and _is_installed("einops"):
        peers["rslearn"] = _rslearn(weights.config)
    if _is_installed("onnx") and _is_installed("onnxruntime"):
        peers |= _onnx(plain.encoder, plain.tokens(example.take(slice(8)))[0])
    return peers


def _is_installed(name: str) -> bool:
    package = importlib.util.find_spec(name)
    return package is not None and package.origin is not None


def _rslearn(config: EncoderConfig) -> Peer:
    """Its one file needs only einops. It takes no batch whose pixels have different gaps, so it is given none."""
    package: Any = importlib.util.find_spec("rslearn")
    file = Path(package.origin).parent / "models/presto/single_file_presto.py"
    spec: Any = importlib.util.spec_from_file_location("peer", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    encoder = module.Encoder(config.width, depth=config.depth, mlp_ratio=config.mlp_ratio, num_heads=config.heads)
    encoder.eval()

    def embed(batch: Inputs) -> object:
        return encoder(batch.values.nan_to_num(), batch.landcover, batch.location[:, :2], None, _NOVEMBER)

    return embed


def _onnx(encoder: Encoder, example_tokens: Tensor) -> dict[str, Peer]:
    """On packed pixels: the graph as it is, and with the runtime's own dynamic quantisation."""
    runtime = importlib.import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        files = {name: Path(folder, f"{name}.onnx") for name in ("float32", "int8")}
        export: Any = torch.onnx.export
        export(
            _PooledBlocks(encoder),
            (example_tokens,),
            files["float32"],
            input_names=["tokens"],
            dynamic_axes={"tokens": [0, 1]},
            dynamo=False,
        )
        importlib.import_module("onnxruntime.quantization").quantize_dynamic(files["float32"], files["int8"])
        sessions = {name: runtime.InferenceSession(file, options) for name, file in files.items()}

    def embed(session: Any, batch: Inputs) -> None:
        for pixels, slots in packed_batches(batch, TOKENS_PER_THREAD):
            session.run(None, {"tokens": np.asarray(encoder.tokenise(batch.take(pixels), slots))})

    return {f"ONNX Runtime {name}": partial(embed, session) for name, session in sessions.items()}
