"""The fields of a synthetic landscape as parcels."""

import geopandas as gpd
import numpy as np
import rasterio.features
import shapely

from prestomap.pipeline.benchmarks.demo.landscape import NAMES


def parcels_of(land, fewest_pixels=25):
    """Each with its true `cover`. The outlines are straightened, so they cut through the pixels along them."""
    number = land._parcel_of_pixel.astype("int32")
    outlines, numbers = zip(*rasterio.features.shapes(number, transform=land.transform), strict=True)
    shapes = shapely.simplify([shapely.geometry.shape(outline) for outline in outlines], 10)
    cover = np.array(NAMES)[land._cover_of_parcel[np.array(numbers, int)]]
    parcels = gpd.GeoDataFrame({"cover": cover}, geometry=shapes, crs=land.epsg)
    parcels = parcels[parcels.area >= 100 * fewest_pixels].reset_index(drop=True)
    return parcels.assign(parcel=parcels.index)


def falsified(classes, share, seed):
    """So many are changed to another class, drawn by how common it is."""
    rng = np.random.default_rng(seed)
    classes = np.array(classes, object)
    declared = classes.copy()
    for row in rng.choice(len(classes), round(share * len(classes)), replace=False):
        declared[row] = rng.choice(classes[classes != classes[row]])
    return declared
