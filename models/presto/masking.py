"""Which tokens pre-training hides, for a whole batch at once."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from prestomap.models.presto.config import LOCATION_GROUP, TERRAIN_GROUP
from prestomap.models.presto.tokens import slot_layout

Strategy = Literal["tokens", "groups", "steps", "contiguous"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)


class Draws(NamedTuple):
    """Random numbers for a batch of `size` pixels, of which only those at some `places` are wanted.

    So a pixel gets the same ones, however the batch is shared among workers.
    """

    generator: torch.Generator
    size: int
    places: Tensor | slice = slice(None)

    def __call__(self, columns: int) -> Tensor:
        """(pixel, column), from 0 to below 1."""
        return torch.rand(self.size, columns, generator=self.generator, device=self.generator.device)[self.places]


def hide(
    present: Tensor,
    steps: int,
    draw: Draws,
    ratio: float = 0.75,
    strategies: Sequence[Strategy] = STRATEGIES,
) -> Tensor:
    """(pixel, slot): `ratio` of the tokens that each pixel has, rounded down, and never its location.

    Each pixel draws a strategy. It hides whole groups, or whole steps, in a random order for as long as they fit.
    Random tokens make up the rest.
    """
    pixels = len(present)
    device = present.device
    group, step = slot_layout(steps).to(device)
    eligible = present & (group != LOCATION_GROUP)
    budget = (eligible.sum(1, keepdim=True) * ratio + 1e-4).long()
    timed = eligible & (group != TERRAIN_GROUP)
    group_order = draw(LOCATION_GROUP + 1)
    step_order = draw(steps)
    # The steps nearest to a random moment are always a run.
    distance_from_moment = (torch.arange(steps, device=device) + 0.5 - draw(1) * steps).abs()
    whole = {
        "tokens": torch.zeros_like(present),
        "groups": _leading_units(eligible, group, group_order, budget),
        "steps": _leading_units(timed, step, step_order, budget),
        "contiguous": _leading_units(timed, step, distance_from_moment, budget),
    }
    choice = (draw(1)[:, 0] * len(strategies)).long().clamp(max=len(strategies) - 1)
    chosen = torch.stack([whole[name] for name in strategies])[choice, torch.arange(pixels, device=device)]
    priority = torch.where(eligible, draw(present.shape[1]) - 2 * chosen, 2)
    rank = priority.argsort(1).argsort(1)
    return torch.lt(rank, budget)


def _leading_units(tokens: Tensor, unit: Tensor, priority: Tensor, budget: Tensor) -> Tensor:
    """The tokens of as many whole units, in order of priority, as the budget holds."""
    sizes = torch.zeros_like(priority, dtype=torch.long).index_add_(1, unit, tokens.long())
    order = priority.argsort(1)
    fits = torch.zeros_like(sizes, dtype=torch.bool).scatter(1, order, sizes.gather(1, order).cumsum(1) <= budget)
    return tokens & fits[:, unit]
