"""The order in which samples are learnt, and each worker's share of them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prestomap.pipeline.grid import divide_up
from prestomap.pipeline.runtime.train import WorkerContext
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.training.local_copies import LocalCopies
from prestomap.pipeline.training.shards import ROWS_IN_GROUP, Rows, read_rows, row_type

# Files are dealt into lanes, and lanes to workers. Most numbers of workers divide this one.
_LANES = 120
_GROUPS_IN_POOL = 2 * _LANES
_SOLE_WORKER = WorkerContext()


class PoolKey(NamedTuple):
    epoch: int
    number: int


class Share(NamedTuple):
    """One worker's `rows` of a pool or a batch, with their ascending `places` among its `size` rows."""

    rows: Rows
    places: NDArray[np.int64]
    size: int

    @classmethod
    def whole(cls, rows: Rows) -> "Share":
        return cls(rows, np.arange(len(rows)), len(rows))

    def split(self, count: int) -> Iterator["Share"]:
        """Of each of so many batches."""
        edges = [self.size * number // count for number in range(count + 1)]
        for start, end in pairwise(edges):
            own = slice(*np.searchsorted(self.places, [start, end]))
            yield Share(self.rows[own], self.places[own] - start, end - start)


class _RowGroup(NamedTuple):
    file: str
    number: int
    rows: int
    lane: int


@dataclass(frozen=True)
class Pools:
    """Each epoch deals all row groups at random into pools, so that a batch mixes many sites in bounded memory.

    A pool depends only on the seed, its epoch and its number. So any number of workers learn from the same batches, and
    a resumed run sees what it would have seen. Each file belongs to one worker, and no other reads it.
    `shards` has each file's name and number of rows.
    """

    folder: Output
    months: int
    shards: Sequence[tuple[str, int]]
    seed: int = 0

    def sizes(self, epoch: int) -> list[int]:
        """The number of rows in each of an epoch's pools."""
        return [int(self._group_sizes[pool].sum()) for pool in self._deal(epoch)]

    def stream(self, keys: Sequence[PoolKey], worker: WorkerContext) -> Iterator[Share]:
        """While one is learnt, the next is loaded."""
        with ThreadPoolExecutor(1) as loader:
            loading = [loader.submit(self.load, key, worker) for key in keys[:1]]
            for key in keys[1:]:
                loading.append(loader.submit(self.load, key, worker))
                yield loading.pop(0).result()
            yield from (last.result() for last in loading)

    def load(self, key: PoolKey, worker: WorkerContext = _SOLE_WORKER) -> Share:
        """A worker's share of a shuffled pool."""
        groups = [self._groups[index] for index in self._deal(key.epoch)[key.number]]
        is_own = [group.lane % worker.size == worker.rank for group in groups]
        is_own_row = np.repeat(is_own, [group.rows for group in groups])
        places = np.random.default_rng([self.seed, *key]).permutation(len(is_own_row))[is_own_row]
        as_bytes = self._read([group for group, own in zip(groups, is_own, strict=True) if own])
        order = np.argsort(places)
        return Share(as_bytes[order].view(row_type(self.months))[:, 0], places[order], len(is_own_row))

    @cached_property
    def _groups(self) -> list[_RowGroup]:
        groups = []
        for index, (file, rows) in enumerate(self.shards):
            for number, first_row in enumerate(range(0, rows, ROWS_IN_GROUP)):
                groups.append(_RowGroup(file, number, min(ROWS_IN_GROUP, rows - first_row), index % _LANES))
        return groups

    @cached_property
    def _group_sizes(self) -> NDArray[np.int64]:
        return np.array([group.rows for group in self._groups])

    @cached_property
    def _lanes(self) -> list[NDArray[np.int64]]:
        """Each one's places in `_groups`."""
        lanes = np.array([group.lane for group in self._groups])
        return [np.flatnonzero(lanes == lane) for lane in np.unique(lanes)]

    @cached_property
    def _copies(self) -> LocalCopies:
        return LocalCopies(self.folder)

    def _deal(self, epoch: int) -> list[NDArray[np.int64]]:
        """For each pool, its places in `_groups`. Each lane is spread evenly, so no worker waits long for another."""
        rng = np.random.default_rng([self.seed, epoch])
        moments = np.empty(len(self._groups))
        for lane in self._lanes:
            moments[lane] = (rng.permutation(len(lane)) + rng.random()) / len(lane)
        return np.array_split(np.argsort(moments), divide_up(len(moments), _GROUPS_IN_POOL))

    def _read(self, groups: Sequence[_RowGroup]) -> NDArray[np.uint8]:
        """(row, byte), which numpy joins and shuffles faster than records."""
        if not self.folder.is_local:
            self._copies.fetch(group.file for group in groups)
        row_bytes = row_type(self.months).itemsize
        parts = [np.empty((0, row_bytes), np.uint8)]
        for file, number, *_ in groups:
            source = self.folder.url(file) if self.folder.is_local else pa.BufferReader(self._copies.view(file))
            parts.append(read_rows(source, self.months, number).view(np.uint8).reshape(-1, row_bytes))
        return np.concatenate(parts)
