"""The saved searches, as any process reads them."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import shapely

from prestomap.pipeline.cube.saved_scenes import SavedScenes, SceneFiles, scene_key, with_private_hrefs
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.job.origins import same_origin
from prestomap.stac.months import Month
from prestomap.stac.scene import Scene
from prestomap.stac.stamps import local_stamp

_LISTINGS_KEPT = 8


class Listing:
    """One source's scenes in one block, as they are now. Local files are looked at anew, as that costs no search.

    `spelling` stands for a local catalogue's folder in fingerprints, so that moving it changes none.
    """

    def __init__(self, files: SceneFiles, saved: SavedScenes, months: Collection[Month], spelling: str) -> None:
        self.source = files.source
        self.origins = files.origins
        self.saved = saved
        wanted = set(months)
        self.scenes = [scene for scene in saved.scenes if self.source.sensor.is_timeless or scene.month in wanted]
        self._deleted = set()
        self._fingerprints: dict[int, str] = {}
        self._by_month: dict[Month | None, list[Scene]] = {}
        self._accounted: dict[Month | None, set[str]] = {}
        for scene in self.scenes:
            key = scene_key(scene)
            stamp = local_stamp(scene)
            if stamp is None:
                self._deleted.add(key)
            stamp = stamp or scene.stamp
            text = scene.description()
            text = text.replace(files.local_folder, spelling) if files.local_folder else text
            is_as_first_seen = stamp in ("", saved.first_stamps.get(key))
            self._fingerprints[id(scene)] = fingerprint(text) if is_as_first_seen else fingerprint(text, stamp)

    def fingerprint(self) -> str:
        """Of all its scenes, with their local files."""
        return fingerprint(self.fingerprints(self.scenes), sorted(self._deleted))

    def fingerprints(self, scenes: Sequence[Scene]) -> list[str]:
        """Of some of its own `scenes`."""
        return [self._fingerprints[id(scene)] for scene in scenes]

    def listed(self, scenes: Sequence[Scene]) -> list[Scene]:
        """Those that the catalogue still has."""
        withdrawn = self.saved.withdrawn
        return [scene for scene in scenes if scene_key(scene) not in withdrawn] if withdrawn else list(scenes)

    def gone(self, scenes: Sequence[Scene]) -> frozenset[str]:
        gone = self.saved.withdrawn | self._deleted
        return frozenset(scene.id for scene in scenes if scene_key(scene) in gone) if gone else frozenset()

    def gone_from(self, details: Mapping[str, Any], month: Month | None) -> list[str]:
        """The ids of the scenes that a stored result was made from, and that can no longer be read."""
        accounted_for = self._accounted_for(month)
        gone = [scene for scene in details.get("scenes", ()) if scene not in accounted_for]
        return gone if gone and same_origin(details.get("origins", ()), self.origins) else []

    def _accounted_for(self, month: Month | None) -> set[str]:
        if month not in self._accounted:
            scenes = self.scenes if self.source.sensor.is_timeless else self.of_month(month)
            self._accounted[month] = {scene.id for scene in scenes} - self.gone(scenes) | self.saved.dropped
        return self._accounted[month]

    def of_month(self, month: Month | None) -> list[Scene]:
        if month not in self._by_month:
            self._by_month[month] = self.source.sensor.scenes_for(self.scenes, month)
        return self._by_month[month]

    def touching(self, area: shapely.Geometry) -> frozenset[str]:
        """The outlines of the scenes whose pixels count somewhere in an area."""
        outlines, tree = self._tree
        return frozenset(outlines[index] for index in tree.query(area, predicate="intersects").tolist())

    @cached_property
    def _tree(self) -> tuple[list[str], shapely.STRtree]:
        """Many scenes share an outline."""
        by_outline = {scene.outline: scene for scene in self.scenes}
        return list(by_outline), shapely.STRtree([scene.reach for scene in by_outline.values()])


@dataclass(frozen=True)
class Listings:
    """Those of one pass through a job's stages, whose `token` tells a worker that it has read them already.

    Attributes:
        files: By sensor, as are the `spellings`.
        private_hrefs: By the name of a saved search, what it could not hold.
    """

    files: Mapping[str, SceneFiles] = field(compare=False)
    months: Collection[Month] = field(compare=False)
    spellings: Mapping[str, str] = field(compare=False)
    private_hrefs: Mapping[str, str] = field(compare=False, repr=False)
    token: str = field(default_factory=secrets.token_hex)

    def of(self, sensor: str, block: str | None) -> Listing:
        """A source with a grid of its own has no blocks."""
        return _listing(self, sensor, block)


@lru_cache(_LISTINGS_KEPT)
def _listing(listings: Listings, sensor: str, block: str | None) -> Listing:
    files = listings.files[sensor]
    saved = files.load(block)
    if saved is None:
        raise LostSearchError(f"{files.output.url(files.name(block))} is lost. Run the job with `--redo plan`.")
    if files.name(block) in listings.private_hrefs:
        saved = with_private_hrefs(saved, listings.private_hrefs[files.name(block)])
    return Listing(files, saved, listings.months, listings.spellings.get(sensor, "./"))


class LostSearchError(UnfinishedError):
    """A saved search is missing or damaged."""
