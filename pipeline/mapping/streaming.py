"""Mapping with no cube: a sheet's months are composited once, and handed to its tiles in memory."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby

from prestomap.pipeline.cube.composite import Composite
from prestomap.pipeline.cube.mask import Mask
from prestomap.pipeline.cube.strips import Outcome, make_in_strips
from prestomap.pipeline.mapping.predict import MapContext, MapTask
from prestomap.pipeline.runtime.task import Preparations, Supply, Task
from prestomap.stac.blocks import Shelf


@dataclass(frozen=True)
class _MonthTask(Task[MapContext, Sequence[Outcome]]):
    """One sensor and month of some tiles of a sheet."""

    composites: Sequence[Composite]

    def describe(self, result: str) -> str:
        return str(self.composites[0])

    def run(self, shared: MapContext) -> Sequence[Outcome]:
        with closing(Shelf()) as shelf:
            outcomes = make_in_strips(self.composites, shared.reader.network, shelf)
        return [outcomes[composite.tile] for composite in self.composites]


def by_sheets(mask: Mask, tasks: Iterator[MapTask]) -> Iterator[MapTask]:
    """The same tasks, each supplied with its composites unless it is wholly masked."""
    for _, of_sheet in groupby(tasks, lambda task: task.source.tile.sheet()):
        sheet_tasks = list(of_sheet)
        kept = [task for task in sheet_tasks if mask.keeps(task.source.tile)]
        by_month = zip(*(task.source.composites or () for task in kept), strict=True)
        preparations = Preparations([_MonthTask(composites) for composites in by_month], len(kept))
        yield from (replace(task, supply=Supply(preparations, part)) for part, task in enumerate(kept))
        nothing = Supply(Preparations([], 1), 0)
        yield from (replace(task, supply=nothing) for task in sheet_tasks if not mask.keeps(task.source.tile))
