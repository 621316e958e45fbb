"""`change`: find the earlier map, compare the two, write the files, and then the summary."""

import logging
from dataclasses import replace
from pathlib import Path

from prestomap.pipeline.errors import StaleError
from prestomap.pipeline.results.change.differences import compare_values
from prestomap.pipeline.results.change.earlier import earlier_store
from prestomap.pipeline.results.change.folder import MATRIX, ChangeFolder
from prestomap.pipeline.results.change.pair import MapPair, PeriodMap
from prestomap.pipeline.results.change.saved import save_latest
from prestomap.pipeline.results.change.summary import Change, MapVersion
from prestomap.pipeline.results.change.transitions import compare_classes
from prestomap.pipeline.results.published import PublishedMaps

log = logging.getLogger(__name__)


def find_change(maps: PublishedMaps, name: str, since: str, to: str | Path | None) -> Change:
    pair = MapPair(PeriodMap(earlier_store(maps, since), name), PeriodMap(maps.store, name), maps.grid.parts)
    pair.check()
    for warning in pair.warnings():
        log.warning(warning)
    folder = ChangeFolder.choose(maps, pair, to)
    finished = folder.finished()
    # The earlier map may have been found in another place this time.
    change = replace(finished, before=_version(pair.before, maps)) if finished else _compare(maps, pair, folder)
    save_latest(maps, change)
    return change


def _compare(maps: PublishedMaps, pair: MapPair, folder: ChangeFolder) -> Change:
    transitions = None
    differences = None
    if pair.after.kind == "classes":
        coverage, transitions, rasters = compare_classes(maps, pair)
    else:
        coverage, differences, rasters = compare_values(maps, pair)
    _check_unchanged(maps, pair)

    files = folder.write_rasters(maps, rasters)
    try:
        _check_unchanged(maps, pair)
    except StaleError:
        folder.take_back(files)
        raise

    change = Change(
        map=pair.after.name,
        before=_version(pair.before, maps),
        after=_version(pair.after, maps),
        coverage=coverage,
        transitions=transitions,
        differences=differences,
        warnings=pair.warnings(),
        folder=folder.output.root,
        files=[*files, MATRIX] if transitions else files,
    )
    folder.finish(change)
    return change


def _check_unchanged(maps: PublishedMaps, pair: MapPair) -> None:
    earlier = pair.before.store
    maps.check_unchanged()
    PublishedMaps(replace(maps.run, output=earlier.output), earlier).check_unchanged()


def _version(period_map: PeriodMap, maps: PublishedMaps) -> MapVersion:
    output = period_map.store.output.url()
    return MapVersion(period_map.period, period_map.version, None if output == maps.output.url() else output)
