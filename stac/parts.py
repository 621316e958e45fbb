"""Making a composite in parts, so that its memory depends on neither its resolution nor the number of its scenes."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from prestomap.stac.raster import PixelGrid, Pixels
from prestomap.stac.sensor import CompositeRequest

# Each cut costs requests, so a window is cut only for more scenes than a month usually has.
_SCENES_OF_A_WHOLE_WINDOW = 8
_SMALLEST_SIDE = 512


def in_parts(
    request: CompositeRequest, composite: Callable[[CompositeRequest], dict[str, Pixels]]
) -> dict[str, Pixels]:
    """The grid is halved until it is no larger than its sensor's window, in 10 m pixels, and has few enough scenes."""
    grid = request.grid
    longest = max(grid.shape) * grid.factor
    windows = math.prod(grid.shape) * (grid.factor / request.source.sensor.window_pixels) ** 2
    fits = windows <= 1 and windows * len(request.scenes) <= _SCENES_OF_A_WHOLE_WINDOW
    if fits or longest <= _SMALLEST_SIDE:
        return composite(request)

    axis = int(np.argmax(grid.shape))
    middle = grid.shape[axis] // 2
    images: dict[str, Pixels] = {}
    for half in (slice(middle), slice(middle, None)):
        rows, columns = (half, slice(None)) if axis == 0 else (slice(None), half)
        for name, values in in_parts(_part(request, rows, columns), composite).items():
            if name not in images:
                images[name] = np.empty(grid.shape, np.float32)
            images[name][rows, columns] = values
    return images


def _part(request: CompositeRequest, rows: slice, columns: slice) -> CompositeRequest:
    whole = request.grid
    grid = PixelGrid(whole.epsg, whole.x[columns], whole.y[rows], whole.resolution).sharing(whole.shelf)
    halo = math.ceil(request.source.sensor.halo_metres / grid.resolution) + 1
    surroundings = grid.padded(halo).envelope()
    scenes = [scene for scene in request.scenes if scene.reach.intersects(surroundings)]
    directions = {direction: mask[rows, columns] for direction, mask in request.directions.items()}
    return replace(request, scenes=scenes, grid=grid, directions=directions)
