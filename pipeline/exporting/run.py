"""`export`: every layer of every sheet, then the collection."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from prestomap.pipeline.cluster.session import Cluster
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.exporting import cog
from prestomap.pipeline.exporting.catalog import COLLECTION, write_collection
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.finished import Finished, over
from prestomap.pipeline.job.load import JobLike, as_job
from prestomap.pipeline.progress import counted
from prestomap.pipeline.stores.layers import Layer
from prestomap.pipeline.stores.output import FORMAT_VERSION, Output
from prestomap.pipeline.stores.reading import MapStore
from prestomap.pipeline.stores.records import Record, Records

_MARKER = "prestomap-export.json"


@dataclass(frozen=True)
class Export:
    collection: str
    files: list[str]
    written: int

    def __str__(self) -> str:
        return f"{counted(len(self.files), 'GeoTIFF')}, listed in {self.collection}"


def export(job: JobLike, to: str | Path | None = None, layers: Sequence[str] = (), crs: str | None = None) -> Export:
    """A file that an earlier export of the same maps finished is not written again."""
    maps = Finished.of(as_job(job))
    store, held = maps.store, maps.store.attributes["layers"]
    if unknown := [name for name in layers if name not in held]:
        raise JobError(f"--layers has {unknown[0]}. Use {', '.join(held)}.")
    names = [*layers, *["embedding_scale"] * ("embedding" in layers)] or [
        name for name in held if not name.endswith("_unsmoothed")
    ]
    chosen = [store.layer(name) for name in dict.fromkeys(names)]
    sheets = [each for each in cog.sheets_of(maps.grid, crs) if each.zone is None or each.zone in store.zones]
    folder = (
        Output(str(to) if "://" in str(to) else str(Path(to).resolve()))
        if to
        else maps.output.below(f"export/{maps.period}")
    )
    if folder.children() and (folder.read_json(_MARKER) or {}).get("period") != maps.period:
        raise JobError(f"{folder.root} already holds something else. Name a new or empty folder with --to.")
    folder.write_json(_MARKER, {"format_version": FORMAT_VERSION, "period": maps.period})
    folder.remove(COLLECTION)
    records, present, work = Records(folder, "files"), set(folder.files("")), []
    for sheet in sheets:
        for layer in chosen:
            record = records.expect(f"{sheet.name}/{layer.name}", fingerprint(store.attributes["content"], sheet.box))
            work += [] if record.current and cog.file_name(sheet, layer) in present else [(sheet, layer, record)]
    with closing(Cluster(maps.job.compute, Path(os.devnull))) as cluster:
        written = len(list(over("export", cluster, _write, work, len(work), store, folder)))
    write_collection(maps, sheets, chosen, folder)
    return Export(
        folder.url(COLLECTION),
        [folder.url(cog.file_name(sheet, layer)) for sheet in sheets for layer in chosen],
        written,
    )


def _write(work: tuple[cog.Sheet, Layer, Record], store: MapStore, folder: Output) -> None:
    sheet, layer, record = work
    with record.writing(folder):
        cog.write_cog(sheet, layer, store, folder)
