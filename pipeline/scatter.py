"""Random places that depend on a seed and a region, and on no tiling."""

import numpy as np
import shapely
from numpy.typing import NDArray


def random_points(region: shapely.Geometry, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """(count, 2) longitudes and latitudes, evenly over the region's area on the globe."""
    flat = shapely.transform(
        shapely.segmentize(region, 1), lambda lon, lat: (lon, np.sin(np.radians(lat))), interleaved=False
    )
    triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(shapely.make_valid(flat)))
    areas, corners = shapely.area(triangles), shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
    # One row of draws for each point, so that a longer sample starts with a shorter one.
    draws = rng.random((count, 3))
    chosen = np.searchsorted(areas.cumsum() / areas.sum(), draws[:, 0]).clip(max=len(areas) - 1)
    weights = np.diff(np.sort(draws[:, 1:]), prepend=0, append=1)
    lon, height = np.einsum("pc,pcd->dp", weights, corners[chosen])
    return np.column_stack([lon, np.degrees(np.arcsin(height))])
