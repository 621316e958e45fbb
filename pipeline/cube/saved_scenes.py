"""What the searches of one source have found in one block. A scene that leaves the catalogue stays listed."""

import json
import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import shapely

from prestomap.pipeline.job.origins import origin_keys, same_origin
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output
from prestomap.stac.catalog import MISSING_ITEM
from prestomap.stac.errors import ReadError
from prestomap.stac.inventory import ROUTINE_REASONS
from prestomap.stac.months import Month
from prestomap.stac.privacy import path_segments
from prestomap.stac.scene import Inventory, Scene
from prestomap.stac.search import EXCLUDED
from prestomap.stac.settings import Source
from prestomap.stac.stamps import local_stamp

# A new scene that is this close in time to one that has left is taken for its new processing.
_SAME_ACQUISITION = timedelta(minutes=1)


def scene_key(scene: Scene) -> str:
    """A store of weather is one item, which gives a scene for each month and variable."""
    return f"{scene.month}/{scene.id}/{min(scene.assets, default='')}"


class SavedScenes(Inventory):
    """Of every month that was ever searched.

    Attributes:
        origins: See `origin_keys`.
        last_left_out: What the last search left out.
        withdrawn: The keys of the scenes that the catalogue no longer has.
        replaced: The ids of scenes that have left the catalogue for a new processing.
        first_stamps: In an output that has results from before scenes had stamps, the first that each was seen with.
    """

    origins: tuple[str, ...] = ()
    last_left_out: dict[str, str] = {}  # noqa: RUF012
    withdrawn: frozenset[str] = frozenset()
    replaced: frozenset[str] = frozenset()
    first_stamps: dict[str, str] = {}  # noqa: RUF012  (pydantic copies it)

    @property
    def dropped(self) -> set[str]:
        """The ids of the scenes that are left out on purpose."""
        return {name for name, reason in self.left_out.items() if reason.startswith(ROUTINE_REASONS)} | self.replaced


@dataclass(frozen=True)
class SceneFiles:
    """Where a source's `SavedScenes` are kept. Their hrefs refer to its location, which only the job file has.

    So they hold no key from a private catalogue's path, and a job can be moved with its scenes.
    `source` is the one that is `written` in the job, with any path made absolute.
    """

    output: Output
    written: Source
    source: Source

    @cached_property
    def origins(self) -> tuple[str, ...]:
        return origin_keys(self.source.provider, self.source.collection, self.written.location, self.source.location)

    @cached_property
    def local_folder(self) -> str | None:
        location = self.source.location or "://"
        return None if "://" in location else posixpath.dirname(location).rstrip("/") + "/"

    def name(self, block: str | None) -> str:
        return names.saved_scenes(self.source.kind, block)

    def size(self, block: str | None) -> int | None:
        return self.output.size(self.name(block))

    def load(self, block: str | None) -> SavedScenes | None:
        restored = {placeholder: text for text, placeholder in self._placeholders.items()}

        def parse(content: bytes) -> SavedScenes:
            if not restored:
                return SavedScenes.model_validate_json(content)
            return SavedScenes.model_validate(self._with_hrefs(json.loads(content), restored))

        return self.output.load(self.name(block), parse)

    def save(self, scenes: SavedScenes, block: str | None) -> bytes:
        """It returns what it wrote."""
        saved = self._with_hrefs(scenes.model_dump(mode="json"), self._placeholders)
        content = json.dumps(saved, separators=(",", ":")).encode()
        self.output.write(self.name(block), content)
        return content

    @cached_property
    def _placeholders(self) -> dict[str, str]:
        if self.local_folder:
            return {self.local_folder: names.SOURCE_FOLDER}
        return {segment: f"<{index}>" for index, segment in enumerate(path_segments(self.source.location or ""))}

    def _with_hrefs(self, saved: Any, replacements: Mapping[str, str]) -> Any:
        for asset in (asset for scene in saved["scenes"] for asset in scene["assets"].values()):
            href = asset["href"]
            if self.local_folder:
                [(old, new)] = replacements.items()
                asset["href"] = new + href.removeprefix(old) if href.startswith(old) else href
            else:
                asset["href"] = "/".join(replacements.get(part, part) for part in href.split("/"))
        return saved

    def updated(
        self, block: str | None, listed: Inventory, area: shapely.Geometry, months: Collection[Month]
    ) -> SavedScenes:
        """What is saved, with a new search of some months in it."""
        earlier = self.load(block)
        if earlier is None or not same_origin(earlier.origins, self.origins):
            _check_no_item_is_missing(listed, self.source)
            earlier = SavedScenes(kind=listed.kind, origin=listed.origin, scenes=())
        known = {scene_key(scene): scene for scene in earlier.scenes}
        scenes = {scene_key(scene): _stamped(scene, known.get(scene_key(scene))) for scene in listed.scenes}
        newcomers = [scene for key, scene in scenes.items() if key not in known]
        left_out = earlier.left_out | dict.fromkeys(self.source.exclude, EXCLUDED) | listed.left_out
        for scene in listed.scenes:
            left_out.pop(scene.id, None)

        withdrawn = set()
        replaced = set(earlier.replaced) - {scene.id for scene in listed.scenes}
        for key, scene in known.items():
            if key in scenes or not scene.footprint.intersects(area):
                continue
            was_searched = self.source.sensor.is_timeless or scene.month in months
            if was_searched and left_out.get(scene.id, "").startswith(ROUTINE_REASONS):
                continue
            if was_searched and any(_reprocesses(new, scene) for new in newcomers):
                replaced.add(scene.id)
                continue
            scenes[key] = scene
            if was_searched or key in earlier.withdrawn:
                withdrawn.add(key)

        first_stamps = {}
        if self.output.exists(names.ADOPTED_SCENES):
            first_stamps = {key: scene.stamp for key, scene in scenes.items() if scene.stamp} | earlier.first_stamps
        return SavedScenes(
            kind=listed.kind,
            origin=listed.origin,
            scenes=tuple(sorted(scenes.values(), key=lambda scene: (scene.time, scene.id, *scene.assets))),
            left_out=left_out,
            axes=listed.axes or earlier.axes,
            origins=self.origins,
            last_left_out=listed.left_out,
            withdrawn=frozenset(withdrawn),
            replaced=frozenset(replaced),
            first_stamps=first_stamps,
        )


def private_hrefs_of(listed: Inventory) -> str:
    """What cannot be saved of a search, for `with_private_hrefs`. It is "" if there is nothing."""
    hrefs = {
        f"{scene_key(scene)}/{name}": asset.private_href
        for scene in listed.scenes
        for name, asset in scene.assets.items()
        if asset.private_href
    }
    return json.dumps(hrefs) if hrefs else ""


def with_private_hrefs(saved: SavedScenes, private_hrefs: str) -> SavedScenes:
    hrefs = json.loads(private_hrefs)
    scenes = []
    for scene in saved.scenes:
        assets = {
            name: asset.model_copy(update={"private_href": hrefs.get(f"{scene_key(scene)}/{name}")})
            for name, asset in scene.assets.items()
        }
        scenes.append(scene.model_copy(update={"assets": assets}))
    return saved.model_copy(update={"scenes": tuple(scenes)})


def _check_no_item_is_missing(listed: Inventory, source: Source) -> None:
    """Only where there was an earlier search can that mean that its scene has since been deleted."""
    for item, reason in listed.left_out.items():
        if reason == MISSING_ITEM:
            raise ReadError(f"sources.{source.kind}: {item}: {reason}. Restore it, or take its link out.")


def _stamped(scene: Scene, known: Scene | None) -> Scene:
    """One whose files are gone, or whose server did not say, keeps the stamp that it had."""
    stamp = local_stamp(scene) or scene.stamp or (known.stamp if known else "")
    return scene.model_copy(update={"stamp": stamp})


def _reprocesses(new: Scene, old: Scene) -> bool:
    is_of_same_pass = abs(new.time - old.time) <= _SAME_ACQUISITION and new.assets.keys() == old.assets.keys()
    return is_of_same_pass and new.footprint.intersection(old.footprint).area > old.footprint.area / 2
