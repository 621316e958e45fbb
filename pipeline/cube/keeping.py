"""A stored month is never made again from less. If scenes of it are gone it is kept, even if it is stale, and named."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from prestomap.pipeline import wording
from prestomap.pipeline.cube.listing import Listing
from prestomap.pipeline.storage.layout import SavedMonth
from prestomap.pipeline.storage.provenance import REDONE, Provenance
from prestomap.pipeline.storage.records import Entry
from prestomap.stac.errors import ReadError
from prestomap.stac.months import Month
from prestomap.stac.scene import Frozen, Scene

log = logging.getLogger(__name__)

# In an entry's details: the provenance that it could not be made again with, and the scenes that were gone then.
_STANDS_FOR = "stands_for"
_GONE = "gone"


def scene_details(scenes: Sequence[Scene], origins: Sequence[str]) -> dict[str, Any]:
    """What an entry must say for this module to judge it."""
    return {"scenes": list(dict.fromkeys(scene.id for scene in scenes)), "origins": list(origins)}


def keep_if_gone(entry: Entry | None, wanted: Provenance, errors: Iterable[ReadError]) -> list[str]:
    """Let a stale entry stand if the errors say that scenes of it are gone, and return their ids."""
    if entry is None:
        return []
    gone = [error.scene for error in errors if error.is_for_good and error.scene in entry.details["scenes"]]
    if gone:
        keep(entry, wanted, gone)
    return gone


def keep(entry: Entry, wanted: Provenance, gone: Sequence[str]) -> None:
    """Let a stale entry stand for the one that is wanted. `gone` names what that would lack."""
    entry.details |= {_STANDS_FOR: wanted.fingerprint, _GONE: list(gone)}


def is_kept_for(entry: Entry, wanted: Provenance) -> bool:
    return entry.details.get(_STANDS_FOR) == wanted.fingerprint


def is_asked_for(entry: Entry | None, wanted: Provenance) -> bool:
    """Whether `--redo` wants it made again, if need be from less."""
    return entry is not None and REDONE in wanted.parts and REDONE in wanted.changed_since(entry.provenance)


class KeptMonth(Frozen):
    """A month of a sensor that is used as it is stored, though scenes of it are `gone`."""

    sensor: str
    month: SavedMonth | None
    gone: list[str]
    is_stale: bool


class KeptMonths:
    def __init__(self) -> None:
        self._gone: defaultdict[tuple[str, Month | None], set[str]] = defaultdict(set)
        self._stale: set[tuple[str, Month | None]] = set()

    def use_stored(self, entry: Entry, wanted: Provenance, listing: Listing, month: Month | None) -> bool:
        """Whether a stored result is to be used: it is current, or it could be made again only from less."""
        is_current = entry.provenance.fingerprint == wanted.fingerprint
        gone = listing.gone_from(entry.details, month)
        if is_kept_for(entry, wanted):
            gone = entry.details[_GONE]
        elif is_asked_for(entry, wanted) and listing.listed(listing.of_month(month)):
            return False
        if gone:
            self.note(listing.source.kind, month, gone, is_stale=not is_current)
        return is_current or bool(gone)

    def note(self, sensor: str, month: Month | None, gone: Collection[str], is_stale: bool) -> None:
        self._gone[sensor, month].update(gone)
        if is_stale:
            self._stale.add((sensor, month))

    def has(self, sensor: str, month: Month | None) -> bool:
        return (sensor, month) in self._gone

    def all(self) -> list[KeptMonth]:
        return [
            KeptMonth(sensor=sensor, month=month, gone=sorted(gone), is_stale=(sensor, month) in self._stale)
            for (sensor, month), gone in self._gone.items()
        ]

    def tell(self) -> None:
        for sensor in dict.fromkeys(sensor for sensor, _ in self._gone):
            keys = [key for key in self._gone if key[0] == sensor]
            months = ", ".join(sorted(str(month) for _, month in keys if month)) or "its composite"
            scenes = wording.some(sorted(set().union(*(self._gone[key] for key in keys))))
            advice = ""
            if self._stale.intersection(keys):
                advice = " No edit or new scene reaches it. To use what is left, run with `--redo cube --month MONTH`."
            log.warning(
                "%s: %s is kept as it was stored, as scenes of it are gone (%s).%s", sensor, months, scenes, advice
            )
