"""The summary of each map's latest comparison, which the output keeps for the report."""

from dataclasses import replace

from pydantic import TypeAdapter

from prestomap.pipeline.results.change.summary import Change
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.versions import Versions

_JSON = TypeAdapter(Change)


def write_summary(folder: Output, file: str, change: Change) -> None:
    folder.write(file, _JSON.dump_json(change))


def read_summary(folder: Output, file: str) -> Change | None:
    return folder.load(file, _JSON.validate_json)


def save_latest(maps: PublishedMaps, change: Change) -> None:
    """A folder within the output is saved as relative to it, since an output can be moved."""
    portable = replace(change, folder=change.folder.removeprefix(f"{maps.output.url()}/"))
    write_summary(maps.output, names.latest_change(maps.period, change.map), portable)


def latest_change(maps: PublishedMaps, name: str) -> Change | None:
    """None if there is none, or if either map has been replaced since. Another job's output is not asked."""
    change = read_summary(maps.output, names.latest_change(maps.period, name))
    if change is None or change.after.version != maps.version(name):
        return None
    if change.before.output is None:
        earlier = Versions(maps.output, "maps").published(change.before.period)
        entry = earlier.manifest.entries.get(name) if earlier else None
        if entry is None or entry.version != change.before.version:
            return None
    is_relative = change.folder.startswith(f"{names.CHANGE}/")
    return replace(change, folder=maps.output.url(change.folder)) if is_relative else change
