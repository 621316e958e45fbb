"""Presto's decoder, which only pre-training uses. Parameters carry the names of the published weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from prestomap.models.presto.encoder import Block, Encoder, EncoderConfig, initialise
from prestomap.models.presto.tokens import (
    GROUPS,
    LANDCOVER_GROUP,
    LOCATION_GROUP,
    TERRAIN_GROUP,
    Inputs,
    month_codes,
    position_codes,
)
from prestomap.models.series import MAX_STEPS, NO_LANDCOVER


class Decoder(nn.Module):
    month_code: Tensor
    position_code: Tensor

    def __init__(self, config: EncoderConfig, depth: int) -> None:
        super().__init__()
        width = config.width
        self.decoder_embed = nn.Linear(width, width)
        self.mask_token = nn.Parameter(torch.zeros(width))
        self.decoder_blocks = nn.ModuleList(Block(config) for _ in range(depth))
        self.decoder_norm = nn.LayerNorm(width)
        self.eo_decoder_pred = nn.ModuleDict({name: nn.Linear(width, len(bands)) for name, bands in GROUPS.items()})
        self.dw_decoder_pred = nn.Linear(width, NO_LANDCOVER)
        self.register_buffer("month_code", month_codes(3 * width // 8), persistent=False)
        self.register_buffer("position_code", position_codes(MAX_STEPS, 3 * width // 8), persistent=False)
        initialise(self)


class Autoencoder(nn.Module):
    def __init__(self, config: EncoderConfig, decoder_depth: int = 2) -> None:
        super().__init__()
        self.encoder, self.decoder = Encoder(config), Decoder(config, decoder_depth)

    def forward(self, inputs: Inputs, visible: Tensor) -> tuple[Tensor, Tensor]:
        """From the (pixel, slot) `visible` tokens: (pixel, step, 17) normalised values and (pixel, step, 9) logits."""
        encoder, decoder = self.encoder, self.decoder
        tokens, slots, real = encoder.padded(inputs, visible)
        known = decoder.decoder_embed(encoder.norm(tokens))
        blank = decoder.mask_token.to(known.dtype)
        tokens = blank.expand(*visible.shape, -1).scatter(
            1, slots[..., None].expand_as(known), torch.where(real[..., None], known, blank)
        )

        group, step = encoder.slot_group[: visible.shape[1]], encoder.slot_step[: visible.shape[1]]
        timed = ((group != TERRAIN_GROUP) & (group != LOCATION_GROUP))[:, None]
        group_code = functional.pad(encoder.channel_embed.weight, (0, 0, 0, 1))[group]
        shared = torch.cat([group_code, decoder.position_code[step] * timed], dim=-1).expand(len(tokens), -1, -1)
        tokens = tokens + torch.cat([decoder.month_code[inputs.months[:, step]] * timed, shared], dim=-1).to(
            known.dtype
        )
        for block in decoder.decoder_blocks:
            tokens = block(tokens)

        # After location and terrain, slots go step by step through the other groups.
        steps, tokens = inputs.values.shape[1], decoder.decoder_norm(tokens)
        by_group = list(tokens[:, 2:].unflatten(1, (steps, -1)).unbind(2))
        by_group.insert(TERRAIN_GROUP, tokens[:, 1:2].expand(-1, steps, -1))
        values = [head(own) for head, own in zip(decoder.eo_decoder_pred.values(), by_group, strict=False)]
        return torch.cat(values, dim=-1).float(), decoder.dw_decoder_pred(by_group[LANDCOVER_GROUP]).float()
