"""A comparison's folder. It never mixes two comparisons, and it is whole once it has its summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Box, Zone
from prestomap.pipeline.labels.tables import csv_text
from prestomap.pipeline.results.change.earlier import location_of
from prestomap.pipeline.results.change.pair import MapPair
from prestomap.pipeline.results.change.rasters import Raster
from prestomap.pipeline.results.change.saved import read_summary, write_summary
from prestomap.pipeline.results.change.summary import Change, Transitions
from prestomap.pipeline.results.exporting.cog import write_raster
from prestomap.pipeline.results.exporting.tiles import ExportTile, export_tiles
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import Records

MATRIX = "matrix.csv"
_SUMMARY = "change.json"
_MARKER = "prestomap-change.json"
# To be raised when a release makes other results from the same two maps.
_METHOD_VERSION = 1


@dataclass(frozen=True)
class _RasterTask(Task[Mapping[str, Raster], None]):
    export_tile: ExportTile
    zone: Zone
    layer_name: str
    tags: Mapping[str, str]

    def describe(self, result: str) -> str:
        return f"Writing the {self.layer_name} of {self.export_tile.name}"

    def run(self, shared: Mapping[str, Raster]) -> None:
        raster = shared[self.layer_name]

        def read(box: Box) -> NDArray[Any]:
            return raster.layer.pack(raster.values(self.zone, box))

        with self.recorded.writing() as writer:
            write_raster(self.export_tile, raster.layer, read, self.tags, writer)


@dataclass(frozen=True)
class ChangeFolder:
    """`content` is the fingerprint of all that its files are made from."""

    output: Output
    pair: MapPair
    content: str

    @classmethod
    def choose(cls, maps: PublishedMaps, pair: MapPair, to: str | Path | None) -> "ChangeFolder":
        """One that is empty, or has this same comparison. Nothing is written yet."""
        sides = [[side.name, side.period, side.version] for side in (pair.before, pair.after)]
        content = fingerprint([_METHOD_VERSION, sides, maps.grid.region.wkt])
        if to:
            output = Output(location_of("--to", str(to)))
        else:
            output = maps.output.below(names.change_folder(maps.period, pair.after.name, pair.before.period, content))
        is_file = output.fs.isfile(output.url())
        if is_file or (output.children() and output.read_json(_MARKER) != {"content": content}):
            raise JobError(
                f"{output.root} already holds something else, or the change between other maps. "
                "Name a new or empty folder with --to."
            )
        return cls(output, pair, content)

    def finished(self) -> Change | None:
        """What an earlier call left, if all of its files are there."""
        change = read_summary(self.output, _SUMMARY)
        if change is None or not self.output.sizes("").keys() >= set(change.files):
            return None
        return replace(change, folder=self.output.root)

    def write_rasters(self, maps: PublishedMaps, rasters: Sequence[Raster]) -> list[str]:
        """It returns the GeoTIFFs' names. One that an earlier call finished stays as it is."""
        self.output.write_json(_MARKER, {"content": self.content})
        self.output.remove_file(_SUMMARY)
        present = self.output.sizes("")
        tags = {
            "period": self.pair.after.period,
            "version": self.pair.after.version,
            "since": self.pair.before.period,
            "since_version": self.pair.before.version,
        }
        files = []
        tasks = []
        for tile in export_tiles(maps, None):
            for raster in rasters:
                file = tile.file(raster.layer)
                results = self._records.expect(file, Provenance.of({"the two maps": self.content}))
                if file not in present:
                    results.record.lose(file, "is missing")
                files.append(file)
                tasks.append(_RasterTask(tile, maps.grid.zone(tile.epsg), raster.layer.name, tags, results=results))
        step = Step("change maps", len(tasks), "files", quiet=True, advice="Try again.", work=Work.MAPS)
        run_tasks(maps.run, step, tasks, {raster.layer.name: raster for raster in rasters})
        return files

    def take_back(self, files: Sequence[str]) -> None:
        """GeoTIFFs that may mix two versions of a map."""
        for file in files:
            self._records.remove(file)

    def finish(self, change: Change) -> None:
        """A table that is there already is kept, as the user may have worked in it."""
        if change.transitions and not self.output.exists(MATRIX):
            self.output.write(MATRIX, csv_text(_matrix_table(change.transitions)).encode("utf-8-sig"))
        write_summary(self.output, _SUMMARY, change)

    @property
    def _records(self) -> Records:
        return Records(self.output, names.EXPORT_RECORDS)


def _matrix_table(transitions: Transitions) -> pd.DataFrame:
    """The three matrices, one below another."""
    matrices = {"estimated": transitions.estimated, "confident": transitions.confident, "mapped": transitions.mapped}
    rows = [
        [figure, name, *hectares]
        for figure, matrix in matrices.items()
        for name, hectares in zip(transitions.classes, matrix, strict=True)
    ]
    return pd.DataFrame(rows, columns=["hectares", "from", *(f"to {name}" for name in transitions.classes)])
