"""What the optical and radar composites share: passes, and reading their scenes."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

from prestomap.stac.access import connections
from prestomap.stac.errors import ReadError
from prestomap.stac.scene import Scene
from prestomap.stac.settings import Network

# Half an orbit: scenes of one satellite that are closer than this are pieces of one pass.
_ONE_PASS = timedelta(minutes=50)


def group_passes(scenes: Iterable[Scene], epsg: int) -> list[list[Scene]]:
    """Scenes by pass. Within a pass those in the target's CRS come first, as they need no resampling."""
    passes: list[list[Scene]] = []
    for scene in sorted(scenes, key=lambda scene: (scene.platform, scene.time)):
        last = passes[-1][-1] if passes else None
        if last and last.platform == scene.platform and scene.time - last.time < _ONE_PASS:
            passes[-1].append(scene)
        else:
            passes.append([scene])
    return [sorted(pieces, key=lambda scene: (scene.epsg != epsg, scene.time, scene.id)) for pieces in passes]


@contextmanager
def naming(scene: Scene) -> Iterator[None]:
    """Put the scene's id into a failure to read it, so that the operator can exclude it."""
    try:
        yield
    except ReadError as error:
        raise ReadError(f"item {scene.id}: {error}", error.status) from None


@contextmanager
def readers(scenes: Sequence[Scene], network: Network) -> Iterator[ThreadPoolExecutor]:
    """Threads for concurrent requests. After a failure, reads that have not begun are dropped."""
    limit = min((connections(asset, network) for scene in scenes for asset in scene.assets.values()), default=1)
    pool = ThreadPoolExecutor(limit)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
