"""What the optical and radar composites share: passes, their mosaics, and the median over them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
from numpy.typing import NDArray

from prestomap.stac.access import connections
from prestomap.stac.errors import ReadError
from prestomap.stac.raster import Pixels, Target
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


def median_of_passes(
    passes: list[list[Scene]],
    variables: Sequence[str],
    read: Callable[[Scene, str], Pixels],
    target: Target,
    pool: ThreadPoolExecutor,
) -> tuple[dict[str, Pixels], Pixels]:
    """Each variable's median over passes, and how many passes gave each pixel any value.

    `read` returns NaN where a scene is not to be used. Where a pass's scenes overlap, the first with a value counts.
    """

    def mosaic(pieces: list[Scene], variable: str) -> Pixels:
        values = read(pieces[0], variable)
        for scene in pieces[1:]:
            values = np.where(np.isnan(values), read(scene, variable), values)
        return values

    pending = {variable: [pool.submit(mosaic, pieces, variable) for pieces in passes] for variable in variables}
    seen = np.zeros((len(passes), *target.shape), bool)
    medians = {}
    for variable in variables:
        stack = np.array([future.result() for future in pending.pop(variable)], np.float32).reshape(seen.shape)
        seen |= np.isfinite(stack)
        medians[variable] = nan_median(stack)
    return medians, seen.sum(0, dtype=np.float32)


def nan_median(stack: NDArray[np.float32]) -> Pixels:
    """The median of the known values along the first axis, and NaN where there are none."""
    if not len(stack):
        return np.full(stack.shape[1:], np.nan, np.float32)
    ordered, count = np.sort(stack, axis=0), np.isfinite(stack).sum(0, keepdims=True)  # NaN sorts last.
    low, high = (np.take_along_axis(ordered, index, axis=0)[0] for index in ((count - 1) // 2, count // 2))
    median: Pixels = (low + high) / 2
    return median
