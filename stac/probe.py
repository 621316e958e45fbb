"""Try a source for real, as cheaply as it can be tried."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import rasterio
import shapely

from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.inventory import nothing_usable, search
from prestomap.stac.months import Month
from prestomap.stac.opening import with_dataset
from prestomap.stac.raster import FINEST_RESOLUTION, PixelGrid, read_window, transformer
from prestomap.stac.scene import Asset, Scene
from prestomap.stac.sensor import CompositeRequest
from prestomap.stac.settings import Network, Source
from prestomap.stac.sources.passes import naming, readers

_BLOCK_PIXELS = 32
_SCENES_TRIED = 8
# About 50 km round the region's middle: small enough for one search, and large enough to have land on a coast.
_NEAR_DEGREES = 0.5


def probe(
    source: Source,
    region: shapely.Geometry,
    months: Sequence[Month],
    network: Network,
    resolution: int = FINEST_RESOLUTION,
) -> str:
    """Search near the region's middle and read one block, as a job would. Returns what was found, or raises."""
    sensor = source.sensor
    area = region.intersection(region.representative_point().buffer(_NEAR_DEGREES, cap_style="square"))
    inventory = search(source, area, months, network)
    if not inventory.scenes:
        reasons = {reason: [item_id] for item_id, reason in inventory.left_out.items()}
        raise nothing_usable(source, inventory.origin, reasons, area, months)

    summary = f"{len({scene.id for scene in inventory.scenes})} items of {inventory.origin}"
    name = sensor.variables[0].name
    stride = max(1, len(inventory.scenes) // _SCENES_TRIED)
    failures: list[SourceError] = []
    has_read = False
    for scene in inventory.scenes[::stride]:
        grid = _block_within(scene, area, resolution)
        month = scene.month if sensor.is_monthly else None
        directions = {scene.direction: np.ones(grid.shape, bool)} if sensor.has_directions else {}
        request = CompositeRequest(source, [scene], month, grid, network, directions)
        try:
            if not (has_read or sensor.has_own_grid):
                _read_across_blocks(scene, grid, network)
            values = sensor.composite(sensor.probe_request(request, inventory))[name]
        except SourceError as error:
            failures.append(error)
            if isinstance(error, ReadError) and error.is_for_good:  # A job can do without a few such scenes.
                continue
            break
        has_read = True
        if np.isfinite(values).any():
            return f"{summary}; {name} is about {np.nanmedian(values):.4g} in {scene.id}{_losses(failures)}"
    else:
        if has_read:
            return f"{summary}; they can be read, but the blocks that were tried are all cloud or nodata"
    raise SourceError(f"{str(failures[-1]).rstrip('.')}. {sensor.alternatives}")


def _losses(failures: Sequence[SourceError]) -> str:
    return f"; but {len(failures)} cannot be used ({failures[0]})" if failures else ""


def _read_across_blocks(scene: Scene, grid: PixelGrid, network: Network) -> None:
    """Every file of a scene, cloudy or not, where four of its blocks meet near a grid. In threads, as a job reads."""

    def read(asset: Asset, dataset: rasterio.DatasetReader) -> None:
        spans = []
        block_shape = dataset.block_shapes[asset.band - 1]
        for (near, _), block, size in zip(grid.lookup(dataset).window, block_shape, dataset.shape, strict=True):
            edge = min(max(round(near / block), 1), (size - 1) // block) * block
            spans.append((max(edge - _BLOCK_PIXELS, 0), min(edge + _BLOCK_PIXELS, size)))
        read_window(dataset, asset, (spans[0], spans[1]))

    with readers([scene], grid, network) as pool, naming(scene):
        futures = [pool.submit(with_dataset, asset, network, partial(read, asset)) for asset in scene.assets.values()]
        for future in futures:
            future.result()


def _block_within(scene: Scene, area: shapely.Geometry, resolution: int) -> PixelGrid:
    """A few pixels of UTM that are in both the scene and the area."""
    overlap = scene.footprint.intersection(area)
    middle = (area if overlap.is_empty else overlap).representative_point()
    first_zone = 32601 if middle.y >= 0 else 32701
    epsg = first_zone + int((middle.x + 180) // 6) % 60
    x, y = transformer(4326, epsg).transform(middle.x, middle.y)
    left = x // resolution * resolution
    top = y // resolution * resolution
    return PixelGrid.from_corner(epsg, left, top, (_BLOCK_PIXELS, _BLOCK_PIXELS), resolution)
