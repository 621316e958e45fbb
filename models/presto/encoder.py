"""Presto's encoder (Tseng et al., arXiv 2304.14065). Parameters carry the names of the published weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from prestomap.models.presto.config import GROUPS, INPUTS, LANDCOVER_GROUP, LOCATION_GROUP, TERRAIN_GROUP, EncoderConfig
from prestomap.models.presto.tokens import Inputs, month_codes, position_codes, slot_layout
from prestomap.models.series import MAX_STEPS, NO_LANDCOVER

# cuDNN's attention makes a plan for each new shape, which takes far longer than a batch, and a tile has hundreds.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.proj = nn.Linear(config.width, config.width)

    def forward(self, tokens: Tensor, real: Tensor | None) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        keys = None if real is None else real[:, None, None]
        if query.requires_grad and query.is_cpu:
            # At this head width, its gradient takes three times as long in bfloat16.
            with torch.autocast("cpu", enabled=False):
                attended = functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), keys)
        elif query.is_cuda:
            with sdpa_kernel(_WITHOUT_CUDNN):
                attended = functional.scaled_dot_product_attention(query, key, value, keys)
        else:
            attended = functional.scaled_dot_product_attention(query, key, value, keys)
        projected: Tensor = self.proj(attended.transpose(1, 2).flatten(2))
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

    def forward(self, tokens: Tensor, real: Tensor | None = None, pool: bool = False) -> Tensor:
        """Transform (pixel, token, width), attending only to `real` tokens. With `pool`, return the mean token."""
        tokens = tokens + self.attn(self.norm1(tokens), real)
        hidden = functional.gelu(self.mlp.fc1(self.norm2(tokens)))
        if pool:  # The mean commutes with a linear map, so fc2 can run once for a pixel, not once for a token.
            tokens = tokens.mean(1)
            hidden = hidden.mean(1)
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
        tables = {
            "slot_group": group,
            "slot_step": step,
            "group_inputs": torch.arange(LOCATION_GROUP + 1)[:, None] == torch.tensor(reader),
            "month_code": functional.pad(month_codes(width // 4), (0, 3 * width // 4)),
            "position_code": functional.pad(position_codes(MAX_STEPS, width // 2), (width // 2, 0)),
        }
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

        initialise(self)

    def input_weights(self) -> Tensor:
        """(width, 20): what each of the 17 channels and the 3 coordinates of the location adds to its token."""
        return torch.cat([layer.get_parameter("weight") for layer in self._input_layers()], dim=1)

    def offsets(self) -> Tensor:
        """(kind, width): the bias and code of each group, then those of each land-cover class."""
        *biases, location = [layer.get_parameter("bias") for layer in self._input_layers()]
        codes = functional.pad(self.channel_embed.weight, (self.config.width // 4, self.config.width // 2))
        groups = torch.stack([*biases, torch.zeros_like(location)]) + codes
        return torch.cat([groups, location[None], self.dw_embed.weight + codes[LANDCOVER_GROUP]])

    def _input_layers(self) -> list[nn.Module]:
        return [*self.eo_patch_embed.values(), self.latlon_embed]

    def tokenise(self, inputs: Inputs, slots: Tensor) -> Tensor:
        """(pixel, token, width) for the given (pixel, token) places in `slot_layout`, and for no others."""
        group = self.slot_group[slots]
        step = self.slot_step[slots]
        pixel = torch.arange(len(slots), device=slots.device)[:, None]

        # A token sees only its own group's channels, so one product applies every group's linear map.
        row = torch.cat([inputs.values[pixel, step], inputs.location[:, None].expand(-1, slots.shape[1], -1)], dim=-1)
        row_of_group = torch.where(self.group_inputs[group], row.nan_to_num(0, 0, 0), 0)
        tokens = functional.linear(row_of_group, self.input_weights())

        kind = torch.where(group == LANDCOVER_GROUP, LOCATION_GROUP + 1 + inputs.landcover[pixel, step], group)
        timed = (group != TERRAIN_GROUP) & (group != LOCATION_GROUP)
        codes = self.month_code[inputs.months[pixel, step]] + self.position_code[step]
        return tokens + functional.embedding(kind, self.offsets()) + codes * timed[..., None]

    def padded(self, inputs: Inputs, visible: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For training, on pixels with any (pixel, slot) tokens `visible`.

        Returns (pixel, token, width) before the final norm, and (pixel, token) slots and which of them are real.
        """
        most_tokens = int(visible.sum(1).max())
        slots = visible.byte().argsort(dim=1, descending=True, stable=True)[:, :most_tokens]
        real = visible.gather(1, slots)
        with torch.autocast(slots.device.type, enabled=False):
            tokens = self.tokenise(inputs, slots)
        for block in self.blocks:
            tokens = block(tokens, real)
        return tokens, slots, real

    def forward(self, inputs: Inputs, slots: Tensor) -> Tensor:
        """(pixel, width) embeddings of pixels that all have the same number of tokens.

        The blocks may be held in a narrower type than the rest; tokens and the final norm keep full precision.
        """
        return self.of_tokens(self.tokenise(inputs, slots).to(next(self.blocks.parameters()).dtype))

    def of_tokens(self, tokens: Tensor) -> Tensor:
        for number, block in enumerate(self.blocks, 1):
            tokens = block(tokens, pool=number == len(self.blocks))
        embedding: Tensor = self.norm(tokens.to(self.norm.weight.dtype))
        return embedding


def initialise(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)
