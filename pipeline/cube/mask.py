"""Mask: which pixels of each tile the job is limited to. A tile with none is neither read nor mapped."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.pipeline.cube.mask_origins import BlockValues, TileValues, origin_of
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.grid import Block, Box, ClippedTile, Tile, TileFingerprints, Zone, joined
from prestomap.pipeline.runtime.reviews import Review, Verdict, review, reviewed_again, run_due
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step
from prestomap.pipeline.runtime.summarising import inputs_of
from prestomap.pipeline.runtime.task import Batch, Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import Records


def _record_key(tile: Tile) -> str:
    return str(tile.sheet())


@dataclass(frozen=True)
class MaskFiles:
    """What a worker needs in order to read a tile's mask. Without a mask `output` is None."""

    output: Output | None

    def pixels(self, clipped: ClippedTile) -> NDArray[np.bool_]:
        """(y, x): the pixels to work on."""
        if self.output is None:
            return clipped.mask()
        tile = clipped.tile
        records = Records(self.output, names.MASK_RECORDS)
        bits = np.frombuffer(records.load(_record_key(tile), names.mask_tile(tile), zlib.decompress), np.uint8)
        return np.unpackbits(bits, count=tile.size**2).reshape(tile.size, -1).astype(bool)


@dataclass(frozen=True)
class Mask:
    """A fingerprint for each tile that has a pixel to work on, and about what `share` of all do."""

    files: MaskFiles
    fingerprints: TileFingerprints | None = None
    share: float = 1

    def keeps(self, tile: Tile) -> bool:
        return self.fingerprint(tile.zone, tile.box) != ""

    def keeps_in(self, block: Block) -> NDArray[np.bool_]:
        """For each of its tiles."""
        return self.fingerprints.has(block) if self.fingerprints else np.ones(len(block), bool)

    def fingerprint(self, zone: Zone, box: Box) -> str | None:
        return self.fingerprints.of_box(zone, box) if self.fingerprints else None

    def of_region(self) -> str | None:
        return self.fingerprints.of_region() if self.fingerprints else None


NO_MASK = Mask(MaskFiles(None))


def kept_pixels(clipped: ClippedTile, tile_values: TileValues, codes: Sequence[float]) -> NDArray[np.bool_]:
    """(y, x)."""
    values = tile_values.read()
    is_kept: NDArray[np.bool_] = np.isin(values, codes) if codes else np.nan_to_num(values) != 0
    return is_kept & clipped.mask()


class _Context(NamedTuple):
    """`codes` are the values to keep, and `redone` the mark of `--redo mask`."""

    records: Records
    codes: Sequence[float]
    redone: str | None


@dataclass(frozen=True)
class _MaskTask(Task[_Context, None]):
    """Its results are a sheet's tiles, by name."""

    tiles: Mapping[str, tuple[ClippedTile, TileValues]]

    def describe(self, result: str) -> str:
        clipped, _ = self.tiles[result]
        return f"The mask of {clipped.tile}"

    def units(self, results: Sequence[str]) -> int:
        return len(results)

    def run(self, shared: _Context) -> None:
        stale = self.recorded.stale()
        with self.recorded.writing(stale.keys()) as writer:
            for name in stale:
                clipped, tile_values = self.tiles[name]
                kept = kept_pixels(clipped, tile_values, shared.codes)
                bits = np.packbits(kept).tobytes()
                writer.write(names.mask_tile(clipped.tile), zlib.compress(bits), [name])
                writer.details(name).update(pixels=int(kept.sum()), content=hashlib.sha256(bits).hexdigest()[:16])


def _tasks(block: Block, values: BlockValues, context: _Context) -> list[_MaskTask]:
    """One for each sheet."""
    tiles = list(block.clipped_tiles())
    pairs = zip(tiles, values.of(tiles), strict=True)
    sheets = [list(sheet) for _, sheet in groupby(pairs, lambda pair: pair[0].tile.sheet())]

    def task_of(sheet: Sequence[tuple[ClippedTile, TileValues]]) -> _MaskTask:
        wanted = {}
        for clipped, tile_values in sheet:
            inputs = {
                "what it is made from": tile_values.fingerprint,
                "`mask.classes`": context.codes,
                "`region`": clipped.outline_text,
            }
            wanted[clipped.tile.name] = Provenance.of(inputs, redone=context.redone)
        results = context.records.expect(_record_key(sheet[0][0].tile), wanted)
        return _MaskTask(dict(zip(wanted, sheet, strict=True)), results=results)

    return context.records.output.each(task_of, sheets)


@dataclass(frozen=True)
class _MaskBatch(Batch[_Context]):
    """Its pieces are the numbers of sheets in the `block`."""

    block: Block
    values: BlockValues

    def tasks(self, shared: _Context) -> Iterator[_MaskTask]:
        yield from _tasks(self.block.part(np.isin(self.block.sheets, self.pieces)), self.values, shared)


class _MaskVerdict(Verdict):
    """A piece of work is a sheet, and a unit a tile. Once none is due, it has the tiles' `fingerprints`, `joined`."""

    fingerprints: str = ""
    pixels: int = 0


@dataclass(frozen=True, kw_only=True)
class _MaskReview(Review[_Context, _MaskVerdict]):
    kind = _MaskVerdict

    block: Block
    values: BlockValues

    def summarise(self, shared: _Context, earlier: _MaskVerdict | None) -> _MaskVerdict:
        tasks = _tasks(self.block, self.values, shared)
        verdict = _MaskVerdict()
        for number, task in enumerate(tasks):
            stale = task.recorded.stale()
            verdict.kept += len(task.tiles) - len(stale)
            if stale:
                name, reason = next(iter(stale.items()))
                verdict.reason = verdict.reason or f"{task.describe(name)}: {reason}"
                verdict.due.append(number)
                verdict.sizes.append(len(stale))
        if not verdict.due:
            details = [task.recorded.record.entries[name].details for task in tasks for name in task.tiles]
            verdict.fingerprints = joined(of_tile["content"] if of_tile["pixels"] else "" for of_tile in details)
            verdict.pixels = sum(of_tile["pixels"] for of_tile in details)
            verdict.inputs = self.inputs
        return verdict

    def batch(self, pieces: Sequence[int], sizes: Sequence[int]) -> _MaskBatch:
        part = self.block.part(np.isin(self.block.sheets, pieces))
        return _MaskBatch(range(len(pieces)), sizes, part, self.values.near(part))


def make_mask(run: Run) -> Mask:
    settings = run.job.mask
    if settings is None:
        return NO_MASK
    origin = origin_of(run, settings)
    context = _Context(Records(run.output, names.MASK_RECORDS), origin.codes, run.redo.mark("mask"))
    reviews = []
    for block in run.grid.blocks:
        values = origin.in_block(block)
        block_review = _MaskReview(
            summaries=context.records.summaries,
            name=block.name,
            inputs=inputs_of(block.fingerprint, values.fingerprint, context.codes, context.redone),
            is_saved=not run.is_small,
            block=block,
            values=values,
        )
        reviews.append(block_review)
    verdicts = review(run, "mask", reviews, context)
    run.stop_if_stale("mask")
    run_due(run, Step("mask", 0, "tiles"), reviews, verdicts, context)
    verdicts = reviewed_again(run, "mask", reviews, verdicts, context)

    fingerprints = TileFingerprints(run.grid.extents)
    for block, verdict in zip(run.grid.blocks, verdicts, strict=True):
        fingerprints.set_block(block, verdict.fingerprints)
    total = sum(verdict.pixels for verdict in verdicts)
    if not total:
        classes = ", ".join(settings.classes) or ("all" if settings.file else "all but 0")
        raise JobError(f"The mask keeps no pixel of the region. Check where it lies, and its `classes` ({classes}).")
    return Mask(MaskFiles(run.output), fingerprints, min(1, total / run.grid.pixels))
