"""The CRS that a file's coordinates are in."""

from pathlib import Path

import pyproj

from prestomap.pipeline.errors import JobError


def crs_on_earth(written: str | pyproj.CRS, path: Path) -> pyproj.CRS:
    """One whose x and y can be turned into longitude and latitude."""
    try:
        crs = pyproj.CRS(written)
    except pyproj.exceptions.CRSError:
        raise JobError(f"`crs` is {written}, which is no known CRS. Give a code such as EPSG:32631.") from None
    no_place = JobError(f"{path} is in `{crs.name}`, which has no place on Earth. Give its true `crs`.")
    if not crs.is_geographic and not crs.is_projected:
        raise no_place
    try:
        pyproj.Transformer.from_crs(crs, 4326)
    except pyproj.exceptions.ProjError:
        raise no_place from None
    return crs
