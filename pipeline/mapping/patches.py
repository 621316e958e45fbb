"""Patches: the places of the maps' shards, in groups that are planned together."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from prestomap.pipeline.grid import Block, Box, Index, Zone
from prestomap.pipeline.mapping.provenances import Provenances, Wanted
from prestomap.pipeline.runtime.summarising import inputs_of
from prestomap.pipeline.storage.arrays import Shard, ZoneArrays
from prestomap.pipeline.storage.layout import OVERVIEW_SHARD, ArrayLayout
from prestomap.pipeline.storage.records import TaskResults

_SHARDS_ACROSS_PATCH = 64


class ShardPlan(NamedTuple):
    """Where each layer has one shard, and what those of each product are to be made from."""

    shard: Shard
    wanted: Wanted

    def expected_in(self, arrays: ZoneArrays) -> TaskResults:
        return arrays.records.expect(arrays.record_key("", self.shard), self.wanted)


class Patch(ABC):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def zone(self) -> Zone: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def part(self, rows: Sequence[int]) -> Self:
        """With only some of its places."""

    @abstractmethod
    def plans(self, provenances: Provenances) -> Iterator[ShardPlan]:
        """One for each place."""

    @abstractmethod
    def inputs(self, provenances: Provenances) -> str:
        """The fingerprint of all that its plans go by. It takes no time for each place."""


@dataclass(frozen=True)
class TilePatch(Patch):
    """A block's tiles."""

    block: Block

    @property
    def zone(self) -> Zone:
        return self.block.extent.zone

    def __len__(self) -> int:
        return len(self.block)

    def part(self, rows: Sequence[int]) -> Self:
        return replace(self, block=self.block.part(rows))


class PredictedPatch(TilePatch):
    @property
    def name(self) -> str:
        return f"predicted/{self.block.name}"

    def plans(self, provenances: Provenances) -> Iterator[ShardPlan]:
        return (ShardPlan(Shard(tile.box), provenances.predictions(tile)) for tile in self.block.each_tile())

    def inputs(self, provenances: Provenances) -> str:
        return inputs_of(self.block.fingerprint, provenances.of_predictions(self.block))


class SmoothedPatch(TilePatch):
    @property
    def name(self) -> str:
        return f"smoothed/{self.block.name}"

    def plans(self, provenances: Provenances) -> Iterator[ShardPlan]:
        return (ShardPlan(Shard(tile.box), provenances.smoothed(tile)) for tile in self.block.each_tile())

    def inputs(self, provenances: Provenances) -> str:
        return inputs_of(self.block.fingerprint, provenances.of_smoothed(self.block))


@dataclass(frozen=True)
class OverviewPatch(Patch):
    """A `box` of one level's pixels. `corners` is (shard, 2): the west and north of each shard in it."""

    of_zone: Zone
    level: int
    box: Box
    corners: Index

    @classmethod
    def all_of(cls, layout: ArrayLayout, level: int) -> Iterator["OverviewPatch"]:
        whole = layout.box(level)
        for square in whole.squares(_SHARDS_ACROSS_PATCH * OVERVIEW_SHARD):
            box = whole.overlap(square) or square
            wests, norths = np.meshgrid(
                np.arange(box.west, box.east, OVERVIEW_SHARD), np.arange(box.north, box.south, -OVERVIEW_SHARD)
            )
            yield cls(layout.zone, level, square, np.column_stack([wests.ravel(), norths.ravel()]))

    @property
    def name(self) -> str:
        return f"overviews/{self.zone.name}/{self.level}/{self.box.west}_{-self.box.north}"

    @property
    def zone(self) -> Zone:
        return self.of_zone

    def __len__(self) -> int:
        return len(self.corners)

    def part(self, rows: Sequence[int]) -> Self:
        return replace(self, corners=self.corners[rows])

    def plans(self, provenances: Provenances) -> Iterator[ShardPlan]:
        for west, north in self.corners.tolist():
            shard = Shard(Box(west, north - OVERVIEW_SHARD, west + OVERVIEW_SHARD, north), level=self.level)
            yield ShardPlan(shard, provenances.overview(self.zone, shard))

    def inputs(self, provenances: Provenances) -> str:
        return inputs_of(provenances.of_overviews(self.zone, self.level, self.box))
