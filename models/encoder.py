"""Presto's encoder (Tseng et al., arXiv 2304.14065). Parameters carry the names of the published weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from prestomap.models.series import MAX_STEPS, NO_LANDCOVER
from prestomap.models.tokens import (
    GROUPS,
    INPUTS,
    LANDCOVER_GROUP,
    LOCATION_GROUP,
    TERRAIN_GROUP,
    Inputs,
    month_codes,
    position_codes,
    slot_layout,
)


@dataclass(frozen=True)
class EncoderConfig:
    """The encoder's size. The defaults are the published model's."""

    width: int = 128
    depth: int = 2
    heads: int = 8
    mlp_ratio: int = 4


class Attention(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.proj = nn.Linear(config.width, config.width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        projected: Tensor = self.proj(mixed.transpose(1, 2).flatten(2))
        return projected


class Mlp(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.width, config.mlp_ratio * config.width)
        self.fc2 = nn.Linear(config.mlp_ratio * config.width, config.width)


class Block(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width)
        self.attn = Attention(config)
        self.norm2 = nn.LayerNorm(config.width)
        self.mlp = Mlp(config)

    def forward(self, tokens: Tensor, pool: bool = False) -> Tensor:
        """Transform (pixel, token, width). With `pool`, return the result's mean over tokens."""
        tokens = tokens + self.attn(self.norm1(tokens))
        hidden = functional.gelu(self.mlp.fc1(self.norm2(tokens)))
        if pool:  # The mean commutes with a linear map, so fc2 can run once for a pixel, not once for a token.
            tokens, hidden = tokens.mean(1), hidden.mean(1)
        result: Tensor = tokens + self.mlp.fc2(hidden)
        return result


class Encoder(nn.Module):
    """Turns the tokens that a pixel has into one embedding."""

    slot_group: Tensor
    slot_step: Tensor
    group_inputs: Tensor
    month_code: Tensor
    position_code: Tensor

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.eo_patch_embed = nn.ModuleDict({name: nn.Linear(len(bands), width) for name, bands in GROUPS.items()})
        self.dw_embed = nn.Embedding(NO_LANDCOVER + 1, width)
        self.latlon_embed = nn.Linear(3, width)
        self.channel_embed = nn.Embedding(LOCATION_GROUP, width // 4)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.norm = nn.LayerNorm(width)

        # The group that reads each of the 17 channels and the 3 coordinates of the location.
        reader = [index for name in INPUTS for index, bands in enumerate(GROUPS.values()) if name in bands]
        reader += [LOCATION_GROUP] * 3
        group, step = slot_layout(MAX_STEPS)
        for name, table in {
            "slot_group": group,
            "slot_step": step,
            "group_inputs": torch.arange(LOCATION_GROUP + 1)[:, None] == torch.tensor(reader),
            "month_code": month_codes(width // 4),
            "position_code": position_codes(MAX_STEPS, width // 2),
        }.items():
            self.register_buffer(name, table, persistent=False)

        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def tokenise(self, inputs: Inputs, slots: Tensor) -> Tensor:
        """(pixel, token, width) for the given (pixel, token) places in `slot_layout`, and for no others."""
        group, step = self.slot_group[slots], self.slot_step[slots]
        pixel = torch.arange(len(slots), device=slots.device)[:, None]
        layers = [*self.eo_patch_embed.values(), self.latlon_embed]

        # A token sees only its own group's channels, so one product applies every group's linear map.
        row = torch.cat([inputs.values[pixel, step], inputs.location[:, None].expand(-1, slots.shape[1], -1)], dim=-1)
        weight = torch.cat([layer.get_parameter("weight") for layer in layers], dim=1)
        tokens = functional.linear(torch.where(self.group_inputs[group], row, 0), weight)

        # What is added to that: the bias or the land-cover class, then the month, group and position codes.
        biases = [layer.get_parameter("bias") for layer in layers]
        offsets = torch.cat(
            [torch.stack([*biases[:-1], torch.zeros_like(biases[0]), biases[-1]]), self.dw_embed.weight]
        )
        offset = torch.where(group == LANDCOVER_GROUP, LOCATION_GROUP + 1 + inputs.landcover[pixel, step], group)
        timed = (group != TERRAIN_GROUP) & (group != LOCATION_GROUP)
        codes = [
            _look_up(self.month_code, inputs.months[pixel, step], timed),
            _look_up(self.channel_embed.weight, group, group != LOCATION_GROUP),
            _look_up(self.position_code, step, timed),
        ]
        return tokens + functional.embedding(offset, offsets) + torch.cat(codes, dim=-1)

    def forward(self, inputs: Inputs, slots: Tensor) -> Tensor:
        """(pixel, width) embeddings of pixels that all have the same number of tokens.

        The blocks may be held in a narrower type than the rest; tokens and the final norm keep full precision.
        """
        tokens = self.tokenise(inputs, slots).to(next(self.blocks.parameters()).dtype)
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens, pool=number == len(self.blocks))
        embedding: Tensor = self.norm(tokens.to(self.norm.weight.dtype))
        return embedding


def _look_up(table: Tensor, rows: Tensor, wanted: Tensor) -> Tensor:
    """Rows of a table, or zeros where they are not wanted."""
    return functional.embedding(torch.where(wanted, rows, len(table)), functional.pad(table, (0, 0, 0, 1)))
