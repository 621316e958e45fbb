"""What the optical and radar composites share: passes, and reading their scenes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar
from weakref import WeakSet

from prestomap.stac.access import reads_at_once
from prestomap.stac.errors import ReadError
from prestomap.stac.raster import PixelGrid
from prestomap.stac.scene import Scene
from prestomap.stac.settings import Network

T = TypeVar("T")

# Half an orbit: scenes of one satellite that are closer than this belong to one pass.
_ONE_PASS = timedelta(minutes=50)
# While it is fetched and decoded, a window takes several times its own size.
_LARGE_WINDOW_PIXELS = 1024**2
_READS_OF_LARGE_WINDOWS = 4


def group_passes(scenes: Iterable[Scene], epsg: int) -> list[list[Scene]]:
    """Scenes by pass. Within a pass those in the grid's CRS come first, as they need no resampling."""
    passes: list[list[Scene]] = []
    for scene in sorted(scenes, key=lambda scene: (scene.platform, scene.time)):
        last = passes[-1][-1] if passes else None
        if last and last.platform == scene.platform and scene.time - last.time < _ONE_PASS:
            passes[-1].append(scene)
        else:
            passes.append([scene])
    return [sorted(one_pass, key=lambda scene: (scene.epsg != epsg, scene.time, scene.id)) for one_pass in passes]


@contextmanager
def naming(scene: Scene) -> Iterator[None]:
    """Put the scene's id into a failure to read it, so that the operator can exclude it."""
    try:
        yield
    except ReadError as error:
        raise type(error)(f"item {scene.id}: {error}", error.status, scene.id) from None


class Readers:
    """Threads for concurrent requests. They outlive a composite, as a new thread must set up PROJ and reconnect."""

    def __init__(self, threads: int) -> None:
        self._pool = _pool(threads)
        self._futures = WeakSet[Future[Any]]()

    def submit(self, read: Callable[..., T], *arguments: Any) -> Future[T]:
        future = self._pool.submit(read, *arguments)
        self._futures.add(future)
        return future

    def close(self) -> None:
        """Drop the reads that have not begun."""
        wait([future for future in list(self._futures) if not future.cancel()])


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


def readers(scenes: Sequence[Scene], grid: PixelGrid, network: Network) -> closing[Readers]:
    threads = min((reads_at_once(asset, network) for scene in scenes for asset in scene.assets.values()), default=1)
    if math.prod(grid.shape) * grid.factor**2 > _LARGE_WINDOW_PIXELS:
        threads = min(threads, _READS_OF_LARGE_WINDOWS)
    return closing(Readers(threads))
