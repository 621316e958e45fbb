"""Choose a kernel for this CPU and encoder, check it against that encoder, and run it."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.encoder import Block, Encoder
from prestomap.models.presto.kernel.arithmetic import Arithmetic, arithmetics, full_precision
from prestomap.models.presto.kernel.folding import FoldedEncoder
from prestomap.models.presto.kernel.probe import probe_pixels
from prestomap.models.presto.kernel.program import write_kernel
from prestomap.models.presto.tokens import Inputs
from prestomap.models.simd.compiler import Function
from prestomap.models.simd.cpus import Cpu, host_kinds

log = logging.getLogger(__name__)

# Real pixels are to keep 0.9995, and there are more of them than a check can try.
_LEAST_COSINE = 0.99975
# Rounding errors cancel in the mean of many tokens. A pixel with fewer than these is worked out in float32.
FEWEST_ROUNDED_TOKENS = 16


def best_kernel(encoder: Encoder, precision: str) -> "Kernel | None":
    """The fastest that reproduces the encoder. None if there is none for this CPU, precision and size of model."""
    cpu = _host()
    if cpu is None or not _is_served(encoder.config):
        return None
    for arithmetic in arithmetics(cpu, precision):
        kernel = Kernel(encoder, arithmetic)
        if kernel.agrees():
            return kernel
        log.debug("The kernel in %s differs from the encoder with these weights, and is not used.", arithmetic)
    return None


def _host() -> Cpu | None:
    """`ATEN_CPU_CAPABILITY=avx2` holds torch to AVX2, and so the kernel too."""
    kinds = host_kinds()
    if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":
        kinds = [cpu for cpu in kinds if cpu.name == "AVX2"]
    return kinds[0] if kinds else None


def _is_served(config: EncoderConfig) -> bool:
    """Tokens must fill the widest vectors, and heads whole words."""
    return config.width % 16 == 0 and config.width % (2 * config.heads) == 0


class Kernel:
    def __init__(self, encoder: Encoder, arithmetic: Arithmetic) -> None:
        self.encoder = encoder
        self.arithmetic = arithmetic
        self._folded = FoldedEncoder.of(encoder)
        self._function = Function(write_kernel(self._folded, arithmetic))
        self._last_layer = [block for block in encoder.blocks if isinstance(block, Block)][-1].mlp.fc2

    def __str__(self) -> str:
        return f"{self.arithmetic}, {self.arithmetic.cpu.name} kernel"

    @cached_property
    def _full_function(self) -> Function:
        return Function(write_kernel(self._folded, full_precision(self.arithmetic.cpu)))

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Tensor:
        """(pixel, width) embeddings."""
        present = inputs.present()
        is_sparse = present.sum(1) < FEWEST_ROUNDED_TOKENS
        if self.arithmetic.is_full or not is_sparse.any():
            return self._embed(self._function, present, inputs)
        embeddings = torch.empty(len(present), self.encoder.config.width)
        for function, pixels in ((self._function, ~is_sparse), (self._full_function, is_sparse)):
            embeddings[pixels] = self._embed(function, present[pixels], inputs.take(pixels))
        return embeddings

    def _embed(self, function: Function, present: Tensor, inputs: Inputs) -> Tensor:
        width = self.encoder.config.width
        layer = self._last_layer
        means = torch.empty(len(present), width + layer.in_features)
        arrays = [tensor.contiguous().numpy() for tensor in (present, *inputs, means)]

        def run(*parts: NDArray[Any]) -> None:
            """On one thread's pixels of each array."""
            function(np.array([len(parts[0]), inputs.values.shape[1], present.shape[1]], np.int64), *parts)

        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run, *(np.array_split(array, threads) for array in arrays)))
        # In float64 a pixel's result is the same to the last bit, whatever the size of its batch.
        last = nn.functional.linear(means[:, width:].double(), layer.weight.double(), layer.bias.double())
        embeddings: Tensor = self.encoder.norm(means[:, :width] + last.float())
        return embeddings

    @torch.no_grad()
    def agrees(self) -> bool:
        for inputs in probe_pixels():
            slots = inputs.present().nonzero()[:, 1].view(len(inputs.values), -1)
            cosines = torch.cosine_similarity(self(inputs), self.encoder(inputs, slots))
            if not cosines.min() >= _LEAST_COSINE:
                return False
        return True
