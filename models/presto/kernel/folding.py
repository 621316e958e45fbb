"""The encoder's parameters, with all that can be worked out beforehand folded in.

Whatever is added to a token has its mean taken off. No norm sees the difference, and none has a mean left to find.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from prestomap.models.presto.config import GROUPS, INPUTS, LOCATION_GROUP, TERRAIN_GROUP, EncoderConfig
from prestomap.models.presto.encoder import Block, Encoder
from prestomap.models.simd.numbers import Int16, Matrix

# Attention's weights are integers of up to 2**12, so 218 of them times such values fit in 32 bits.
WEIGHT_BITS = 12
_LARGEST_VALUE = 2_300
# What is kept free of each bound, for the rounding of a layer's inputs and weights.
_HEADROOM = 0.8


class Layer(NamedTuple):
    """`weights` is (output, input)."""

    weights: Matrix
    bias: Matrix


@dataclass(frozen=True)
class FoldedBlock:
    """`qkv` and `fc1` take a token over its root mean square. `qkv` gives numbers that always fit attention's integers.

    Attributes:
        score_units: (head,), the power of two that a score of 1 stands for.
        value_units: (head,), what a value of 1 stands for.
    """

    qkv: Layer
    score_units: Matrix
    value_units: Matrix
    proj: Layer
    fc1: Layer
    fc2: Layer


@dataclass(frozen=True)
class TokenTables:
    """A token is a sum of rows of these tables. Each row has its term of the token, then of the first block's `qkv`.

    Attributes:
        inputs: A row for each of the 17 channels and the 3 coordinates, to be multiplied by it.
        kinds: For each group, and then each land-cover class.
        months: With `positions`, only for the groups that are `is_timed`.
        first_inputs: (group + 1,), where each group's inputs begin.
    """

    inputs: Matrix
    kinds: Matrix
    months: Matrix
    positions: Matrix
    slot_groups: NDArray[np.int64]
    slot_steps: NDArray[np.int64]
    is_timed: NDArray[np.float32]
    first_inputs: NDArray[np.int64]


@dataclass(frozen=True)
class FoldedEncoder:
    config: EncoderConfig
    epsilon: float
    tokens: TokenTables
    blocks: list[FoldedBlock]

    @classmethod
    @torch.no_grad()
    def of(cls, encoder: Encoder) -> "FoldedEncoder":
        blocks = [_folded(block, encoder.config) for block in encoder.blocks if isinstance(block, Block)]
        return cls(encoder.config, encoder.norm.eps, _token_tables(encoder, blocks[0].qkv), blocks)


def _token_tables(encoder: Encoder, first_qkv: Layer) -> TokenTables:
    def with_qkv(terms: Tensor) -> Matrix:
        centred = _array(terms - terms.mean(1, keepdim=True))
        return np.hstack([centred, centred @ first_qkv.weights.T])

    groups = np.arange(LOCATION_GROUP + 1)
    return TokenTables(
        inputs=with_qkv(encoder.input_weights().T),
        kinds=with_qkv(encoder.offsets()),
        months=with_qkv(encoder.month_code),
        positions=with_qkv(encoder.position_code),
        slot_groups=encoder.slot_group.numpy(),
        slot_steps=encoder.slot_step.numpy(),
        is_timed=np.isin(groups, (TERRAIN_GROUP, LOCATION_GROUP), invert=True).astype(np.float32),
        first_inputs=np.array([0, *accumulate(map(len, GROUPS.values())), len(INPUTS), len(INPUTS) + 3]),
    )


def _folded(block: Block, config: EncoderConfig) -> FoldedBlock:
    qkv = _after_norm(block.attn.qkv, block.norm1)
    weights = qkv.weights.reshape(3, config.heads, -1, config.width)
    bias = qkv.bias.reshape(3, config.heads, -1)
    # No token is longer than this after a norm, which bounds each query, key and value.
    token_length = math.sqrt(config.width)
    longest = token_length * np.linalg.norm(weights[:2], 2, axis=(2, 3)) + np.linalg.norm(bias[:2], axis=2)
    largest_value = (token_length * np.linalg.norm(weights[2], axis=2) + np.abs(bias[2])).max(1)
    units = np.vstack([longest / Int16.LENGTH, largest_value / _LARGEST_VALUE]) / _HEADROOM + 1e-20
    head_width = config.width // config.heads
    unit_of_output = units.ravel().repeat(head_width)
    return FoldedBlock(
        qkv=Layer(qkv.weights / unit_of_output[:, None], qkv.bias / unit_of_output),
        score_units=units[0] * units[1] * math.log2(math.e) / math.sqrt(head_width),
        value_units=units[2],
        proj=_centred(block.attn.proj),
        fc1=_after_norm(block.mlp.fc1, block.norm2),
        fc2=_centred(block.mlp.fc2),
    )


def _after_norm(layer: nn.Linear, norm: nn.LayerNorm) -> Layer:
    """With the norm's scale and shift. A token has no mean, so the rows can do without theirs."""
    weights = _array(layer.weight) * _array(norm.weight)
    bias = _array(layer.bias) + _array(layer.weight) @ _array(norm.bias)
    return Layer(weights - weights.mean(1, keepdims=True), bias)


def _centred(layer: nn.Linear) -> Layer:
    weights = _array(layer.weight)
    bias = _array(layer.bias)
    return Layer(weights - weights.mean(0), bias - bias.mean())


def _array(tensor: Tensor) -> Matrix:
    return tensor.detach().double().numpy()
