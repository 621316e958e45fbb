"""How Presto cuts a series into tokens, and their fixed codes."""

from typing import NamedTuple

import torch
from torch import Tensor

from prestomap.models.modules import to_device
from prestomap.models.presto.config import GROUPS, INPUTS, LOCATION_GROUP, NORMALISATION, TERRAIN_GROUP
from prestomap.models.series import CHANNELS, NO_LANDCOVER, Series


class Inputs(NamedTuple):
    """A series as the encoder takes it.

    Attributes:
        values: (pixel, step, 17) normalised `INPUTS`, NaN where missing.
        landcover: (pixel, step) classes.
        months: (pixel, step), 0 for January.
        location: (pixel, 3) points on the unit sphere.
    """

    values: Tensor
    landcover: Tensor
    months: Tensor
    location: Tensor

    @classmethod
    def of(cls, series: Series, device: torch.device | str = "cpu") -> "Inputs":
        values = to_device(series.values, torch.float32, device)
        landcover = to_device(series.landcover, torch.long, device)
        months = to_device(series.months, torch.long, device)
        latlon = to_device(series.latlon, torch.float64, device)
        return cls.from_physical(values, landcover, months, latlon)

    @classmethod
    def from_physical(cls, values: Tensor, landcover: Tensor, months: Tensor, latlon: Tensor) -> "Inputs":
        """From tensors that hold what the fields of a `Series` hold."""
        red = values[..., CHANNELS.index("B04")]
        nir = values[..., CHANNELS.index("B08")]
        ndvi = torch.where(nir + red <= 0, 0, (nir - red) / (nir + red))
        centre, scale = values.new_tensor([NORMALISATION.get(name, (0, 1)) for name in INPUTS]).T
        lat, lon = latlon.deg2rad().T
        location = torch.stack([lat.cos() * lon.cos(), lat.cos() * lon.sin(), lat.sin()], dim=-1).float()
        normalised = (torch.cat([values, ndvi[..., None]], dim=-1) - centre) / scale
        return cls(normalised, landcover, months, location)

    def take(self, pixels: Tensor | slice) -> "Inputs":
        return Inputs(*(part[pixels] for part in self))

    def present(self) -> Tensor:
        """(pixel, slot): whether each token of `slot_layout` has all of its channels."""
        known = self.values.isfinite()
        by_group = [known[..., [INPUTS.index(name) for name in names]].all(-1) for names in GROUPS.values()]
        by_group.append(self.landcover != NO_LANDCOVER)
        by_group.append(torch.ones_like(by_group[0]))  # Every pixel has its location.
        group, step = slot_layout(self.values.shape[1]).to(known.device)
        return torch.stack(by_group, dim=1)[:, group, step]


def slot_layout(steps: int) -> Tensor:
    """(2, slot): the group and the step of every token that a series can have.

    Location and terrain come first and have one token each. The rest go step by step, so the layout of a short
    series is the start of a long one's.
    """
    timed = [group for group in range(LOCATION_GROUP) if group != TERRAIN_GROUP]
    slots = [(LOCATION_GROUP, 0), (TERRAIN_GROUP, 0), *((group, step) for step in range(steps) for group in timed)]
    return torch.tensor(slots).T


def month_codes(width: int) -> Tensor:
    """(12, width): half the columns hold the sine of the month's angle, and half its cosine."""
    angle = torch.arange(12, dtype=torch.float64) * (2 * torch.pi / 12)
    return torch.stack([angle.sin(), angle.cos()], dim=1).repeat_interleave(width // 2, dim=1).float()


def position_codes(steps: int, width: int) -> Tensor:
    """(steps, width): sines in the even columns and cosines in the odd, of base 1000."""
    column = torch.arange(width, dtype=torch.float64)
    angle = torch.arange(steps)[:, None] / 1000 ** (2 * (column // 2) / width)
    return torch.where(column % 2 == 0, angle.sin(), angle.cos()).float()
