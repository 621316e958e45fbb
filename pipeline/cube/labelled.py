"""The series under the labels. They are saved, as a head may be refitted when no cube or provider has them any more."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from prestomap.models import tensor_file
from prestomap.pipeline.cube.composite import Composite, Packed
from prestomap.pipeline.cube.dropped import DroppedScenes
from prestomap.pipeline.cube.series import CubeReader, PackedSeries
from prestomap.pipeline.grid import PIXEL, ClippedTile, Index
from prestomap.pipeline.labels.located import KEY, LocatedSeries
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.stac.errors import ReadError
from prestomap.stac.months import Month

_KNOWN = "known"


@dataclass
class SavedSeries:
    """Of every pixel of a tile that has ever had a label.

    Attributes:
        composites: By fingerprint, each layer's (pixel,) numbers, and for which pixels they are `known`.
        latest: By sensor and month, the fingerprint and the scenes of the last composite that was saved.
    """

    east: Index = field(default_factory=lambda: np.zeros(0, np.int64))
    north: Index = field(default_factory=lambda: np.zeros(0, np.int64))
    composites: dict[str, Packed] = field(default_factory=dict)
    latest: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_bytes(cls, content: bytes) -> "SavedSeries":
        arrays, description = tensor_file.unpack("series", content, "")
        if "east" not in arrays:
            return cls()
        fingerprints = {name.partition(".")[0] for name in arrays if "." in name}
        composites = {fingerprint: tensor_file.below(fingerprint, arrays) for fingerprint in fingerprints}
        return cls(arrays["east"], arrays["north"], composites, description["latest"])

    def to_bytes(self) -> bytes:
        arrays = {"east": self.east, "north": self.north}
        for fingerprint, layers in self.composites.items():
            arrays |= tensor_file.nest(fingerprint, layers)
        return tensor_file.pack("series", arrays, {"latest": self.latest})

    def rows(self, east: Index, north: Index) -> NDArray[np.intp]:
        """Of some pixels. New ones are added, with nothing known."""
        rows = pd.MultiIndex.from_arrays([self.east, self.north]).get_indexer(pd.MultiIndex.from_arrays([east, north]))
        is_new = rows < 0
        added = int(is_new.sum())
        rows[is_new] = len(self.east) + np.arange(added)
        self.east = np.concatenate([self.east, east[is_new]])
        self.north = np.concatenate([self.north, north[is_new]])
        for layers in self.composites.values():
            layers |= {name: np.pad(numbers, (0, added)) for name, numbers in layers.items()}
        return np.asarray(rows)

    def unknown(self, fingerprint: str, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return rows[~self.composites[fingerprint][_KNOWN][rows]] if fingerprint in self.composites else rows

    def add(self, fingerprint: str, rows: NDArray[np.intp], packed: Packed) -> None:
        layers = self.composites.setdefault(fingerprint, {})
        for name, numbers in {**packed, _KNOWN: np.ones(len(rows), bool)}.items():
            layers.setdefault(name, np.zeros(len(self.east), numbers.dtype))[rows] = numbers.ravel()

    def take(self, fingerprint: str, rows: NDArray[np.intp]) -> Packed:
        return {name: numbers[rows] for name, numbers in self.composites[fingerprint].items() if name != _KNOWN}


@dataclass(frozen=True)
class LabelReadTask(Task[CubeReader, LocatedSeries]):
    """A tile's labelled pixels in order, with their `start`, and the months that they need.

    A tile outside the region has its `own_reader`.
    """

    clipped: ClippedTile
    pixels: pd.DataFrame
    months: tuple[Month, ...]
    own_reader: CubeReader | None = None

    def describe(self, result: str) -> str:
        return f"Reading the labelled pixels of {self.clipped.tile}"

    def run(self, shared: CubeReader) -> LocatedSeries:
        reader = self.own_reader or shared
        row_of_pixel = self.pixels.groupby(PIXEL).ngroup()
        data = self._read(self.pixels[~row_of_pixel.duplicated()], reader)
        parts = []
        for start, pixels in self.pixels.groupby("start"):
            rows = row_of_pixel[self.pixels["start"] == start].to_numpy()
            series = data.series(rows, Month.parse(start).onwards(len(reader.months)))
            parts.append(LocatedSeries(pixels[KEY], series, data.descending[rows].astype(np.int8)))
        return LocatedSeries.concatenate(parts)

    def _read(self, pixels: pd.DataFrame, reader: CubeReader) -> PackedSeries:
        file = names.label_series(self.clipped.tile)
        saved = reader.output.load(file, SavedSeries.from_bytes) or SavedSeries()
        before = saved.to_bytes()
        east, north = pixels[["east", "north"]].to_numpy(np.int64).T
        rows = saved.rows(east, north)
        composites = reader.contents.tile(self.clipped, self.months).composites
        parts = [self._at_labels(saved, composite, rows, reader) for composite in composites]
        after = saved.to_bytes()
        if after != before:
            reader.output.write(file, after)
        return reader.assemble(self.clipped.tile.zone, east, north, self.months, parts)

    def _at_labels(
        self, saved: SavedSeries, composite: Composite, rows: NDArray[np.intp], reader: CubeReader
    ) -> Packed:
        """If scenes of the last composite that was saved are gone, that one stands in for the pixels that it has."""
        name = f"{composite.sensor.name}/{composite.month}"
        latest = saved.latest.get(name, {"fingerprint": None, "scenes": []})
        fingerprint = composite.provenance.fingerprint
        if not composite.is_stored and not composite.gone.isdisjoint(latest["scenes"]):
            packed = saved.take(latest["fingerprint"], rows)
            is_new = np.isin(rows, saved.unknown(latest["fingerprint"], rows))
            if is_new.any():
                self._read_unknown(saved, composite, rows[is_new], reader)
                for layer, numbers in saved.take(fingerprint, rows[is_new]).items():
                    packed[layer][is_new] = numbers
            return packed
        are_all_saved = not len(saved.unknown(latest["fingerprint"], rows))
        needed = latest["scenes"] if are_all_saved else ()
        try:
            self._read_unknown(saved, composite, rows, reader, needed)
        except ReadError as error:
            if not (error.is_for_good and error.scene in needed):
                raise
            return saved.take(latest["fingerprint"], rows)
        scenes = {*(scene.id for scene in composite.scenes), *composite.gone}
        saved.latest[name] = {"fingerprint": fingerprint, "scenes": sorted(scenes)}
        return saved.take(fingerprint, rows)

    def _read_unknown(
        self,
        saved: SavedSeries,
        composite: Composite,
        rows: NDArray[np.intp],
        reader: CubeReader,
        needed: Sequence[str] = (),
    ) -> None:
        """It raises rather than do without a scene that is `needed`."""
        fingerprint = composite.provenance.fingerprint
        unknown = saved.unknown(fingerprint, rows)
        if not len(unknown):
            return
        east = saved.east[unknown]
        north = saved.north[unknown]
        if composite.is_stored:
            months = [composite.month] if composite.month else []
            packed = reader.stored(self.clipped.tile.zone, east, north, months, composite.sensor.name)
        else:
            inputs = {layer.name for layer in reader.inputs}
            made = composite.at(east, north, reader.network)
            for scene in made.dropped.keys() & needed:
                raise made.dropped[scene]
            DroppedScenes(reader.output).note(composite, made.dropped)
            packed = {name: numbers for name, numbers in made.packed.items() if name in inputs}
        saved.add(fingerprint, unknown, packed)
