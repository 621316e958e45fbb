"""The fused encoder of `kernel.c`, for CPUs with bfloat16 instructions. It is built at install, if it can be."""

import ctypes
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prestomap.models.presto.encoder import Block, Encoder
from prestomap.models.presto.tokens import GROUPS, INPUTS, Inputs

log = logging.getLogger(__name__)

_PANEL, _HEAD = 64, 16
LEAST_COSINE = 0.9995


@cache
def library() -> Any:
    spec = find_spec("prestomap.models.presto._kernel")
    return ctypes.CDLL(spec.origin) if spec and torch.cpu.get_capabilities().get("avx512_bf16") else None


class Kernel:
    """An encoder's parameters in the layout of the C code's `Model`, every field of which has 64 bits."""

    @classmethod
    def of(cls, encoder: Encoder) -> "Kernel | None":
        """None where there is no kernel for this machine and model, or it does not reproduce the encoder."""
        config = encoder.config
        if library() is None or config.width % _PANEL or config.width != _HEAD * config.heads:
            return None
        amx = torch.cpu.get_capabilities().get("amx_bf16") and library().request_amx()
        for tiles in (True, False) if amx else (False,):
            if (kernel := cls(encoder, library(), tiles)).agrees():
                return kernel
            log.warning("The %s differs from the encoder with these weights, and is not used.", kernel)
        return None

    @torch.no_grad()
    def __init__(self, encoder: Encoder, code: Any, amx: bool) -> None:
        self.encoder, self.code, self.amx = encoder, code, amx
        self._held: list[Tensor] = []
        config, blocks = encoder.config, [block for block in encoder.blocks if isinstance(block, Block)]
        self._last = blocks[-1].mlp.fc2
        layers = [_layers(block) for block in blocks]
        first_qkv = layers[0][0][0]
        terms = encoder.input_weights().T, encoder.offsets(), encoder.month_code, encoder.position_code
        tables = [torch.cat([rows, (rows - rows.mean(1, keepdim=True)) @ first_qkv.T], dim=1) for rows in terms]
        first_input = torch.tensor([0, *accumulate(map(len, GROUPS.values())), len(INPUTS), len(INPUTS) + 3])
        linears = [self._hold(part) for block in layers for weight, bias in block for part in (_panels(weight), bias)]
        parts = *tables, _gelu_table(), encoder.slot_group, encoder.slot_step, first_input, torch.tensor(linears)
        sizes = config.width, config.mlp_ratio * config.width, config.depth, int(amx)
        self._model = self._hold(torch.tensor([*sizes, *map(self._hold, parts)]))

    def __str__(self) -> str:
        return f"{'AMX' if self.amx else 'AVX-512'} kernel"

    def _hold(self, tensor: Tensor) -> int:
        self._held.append(tensor.detach().clone(memory_format=torch.contiguous_format))
        return self._held[-1].data_ptr()

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Tensor:
        width, present = self.encoder.config.width, inputs.present()
        pooled = torch.empty(len(present), width + self._last.in_features)
        arrays = [part.contiguous() for part in (present, *inputs, pooled)]

        def run(*own: Tensor) -> None:
            numbers = (
                self._model,
                len(own[0]),
                inputs.values.shape[1],
                present.shape[1],
                *(part.data_ptr() for part in own),
            )
            if not self.code.encode(*map(ctypes.c_int64, numbers)):
                raise MemoryError

        with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
            list(pool.map(run, *(array.tensor_split(threads) for array in arrays)))
        # In float64 a pixel's result is the same to the last bit, whatever the size of its batch.
        last = nn.functional.linear(pooled[:, width:].double(), self._last.weight.double(), self._last.bias.double())
        embeddings: Tensor = self.encoder.norm(pooled[:, :width] + last.float())
        return embeddings

    @torch.no_grad()
    def agrees(self) -> bool:
        values = torch.rand(4, 12, len(INPUTS), generator=torch.Generator().manual_seed(0))
        steps = torch.arange(12).expand(4, -1)
        inputs = Inputs(values, steps % 9, steps, nn.functional.normalize(values[:, 0, :3]))
        expected = self.encoder(inputs, inputs.present().nonzero()[:, 1].view(4, -1))
        return bool(torch.cosine_similarity(self(inputs), expected).min() >= LEAST_COSINE)


def _layers(block: Block) -> list[tuple[Tensor, Tensor]]:
    """(weight, bias) of qkv, proj, fc1 and fc2, with the norms and the softmax's scale folded in."""
    qkv, fc1 = (
        (layer.weight * norm.weight, layer.bias + layer.weight @ norm.bias)
        for layer, norm in ((block.attn.qkv, block.norm1), (block.mlp.fc1, block.norm2))
    )
    scale = torch.tensor([math.log2(math.e) / math.sqrt(_HEAD), 1, 1]).repeat_interleave(len(qkv[1]) // 3)
    proj, fc2 = block.attn.proj, block.mlp.fc2
    return [(qkv[0] * scale[:, None], qkv[1] * scale), (proj.weight, proj.bias), fc1, (fc2.weight, fc2.bias)]


def _panels(weight: Tensor) -> Tensor:
    return weight.bfloat16().view(len(weight) // _PANEL, _PANEL, -1, 2).transpose(1, 2)


def _gelu_table() -> Tensor:
    """(3, 32): the parabola that fits the normal distribution function on each quarter from -4 to 4."""
    pieces = torch.arange(-16, 16, dtype=torch.float64)[:, None] / 4 + torch.linspace(0, 0.25, 9)
    return torch.tensor(np.array([np.polyfit(x, torch.special.ndtr(x), 2) for x in pieces]).T, dtype=torch.float32)
