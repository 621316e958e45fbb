import numpy as np
import rasterio
from rasterio.transform import Affine


def write_chip(path, pixels, bands=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = np.shape(pixels)
    place = Affine(10, 0, 500_000, 0, -10, 5_600_000)
    with rasterio.open(path, "w", "GTiff", width, height, count, 32631, place, "float32") as file:
        file.write(np.asarray(pixels, "float32"))
        if bands:
            file.descriptions = bands
