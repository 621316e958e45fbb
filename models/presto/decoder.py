"""Presto's decoder, which only pre-training uses. Parameters carry the names of the published weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from prestomap.models.fusing import fuse
from prestomap.models.presto.config import GROUPS, LANDCOVER_GROUP, LOCATION_GROUP, TERRAIN_GROUP, EncoderConfig
from prestomap.models.presto.encoder import Block, Encoder, initialise
from prestomap.models.presto.tokens import Inputs, month_codes, position_codes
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
        self.encoder = Encoder(config)
        self.decoder = Decoder(config, decoder_depth)

    def fuse(self) -> None:
        fuse(*self.encoder.blocks, *self.decoder.decoder_blocks)

    def forward(self, inputs: Inputs, visible: Tensor) -> tuple[Tensor, Tensor]:
        """From the (pixel, slot) `visible` tokens: (pixel, step, 17) normalised values and (pixel, step, 9) logits."""
        tokens = self._encoded(inputs, visible)
        tokens = tokens + self._codes(inputs, slots=visible.shape[1]).to(tokens.dtype)
        for block in self.decoder.decoder_blocks:
            tokens = block(tokens)
        return self._reconstructed(self.decoder.decoder_norm(tokens), steps=inputs.values.shape[1])

    def _encoded(self, inputs: Inputs, visible: Tensor) -> Tensor:
        """(pixel, slot, width): each visible token as it was encoded, and the mask token in every other slot."""
        tokens, slots, real = self.encoder.padded(inputs, visible)
        encoded = self.decoder.decoder_embed(self.encoder.norm(tokens))
        mask_token = self.decoder.mask_token.to(encoded.dtype)
        all_masked = mask_token.expand(*visible.shape, -1)
        places = slots[..., None].expand_as(encoded)
        return all_masked.scatter(1, places, torch.where(real[..., None], encoded, mask_token))

    def _codes(self, inputs: Inputs, slots: int) -> Tensor:
        """(pixel, slot, width): each slot's month, group and position."""
        group = self.encoder.slot_group[:slots]
        step = self.encoder.slot_step[:slots]
        timed = ((group != TERRAIN_GROUP) & (group != LOCATION_GROUP))[:, None]
        month_code = self.decoder.month_code[inputs.months[:, step]] * timed
        group_code = functional.pad(self.encoder.channel_embed.weight, (0, 0, 0, 1))[group]
        position_code = self.decoder.position_code[step] * timed
        same_for_all_pixels = torch.cat([group_code, position_code], dim=-1).expand(len(month_code), -1, -1)
        return torch.cat([month_code, same_for_all_pixels], dim=-1)

    def _reconstructed(self, tokens: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        # After location and terrain, slots go step by step through the other groups.
        by_group = list(tokens[:, 2:].unflatten(1, (steps, -1)).unbind(2))
        by_group.insert(TERRAIN_GROUP, tokens[:, 1:2].expand(-1, steps, -1))
        values = [layer(by_group[group]) for group, layer in enumerate(self.decoder.eo_decoder_pred.values())]
        logits = self.decoder.dw_decoder_pred(by_group[LANDCOVER_GROUP])
        return torch.cat(values, dim=-1).float(), logits.float()
