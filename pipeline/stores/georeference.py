"""Coordinates and CRS of a group, in CF's terms and in GeoZarr's."""

from typing import Any

import numpy as np
import pyproj
import zarr
from numpy.typing import NDArray

from prestomap.pipeline.grid import METRES, Extent
from prestomap.stac.months import Month
from prestomap.stac.raster import Target
from prestomap.stac.scene import Axes

_CONVENTIONS = {"proj": "f17cb550-5864-4468-aeb7-f3180cfb622f", "spatial": "689b58e2-cf7b-45e0-9fff-9cfc0883d6b4"}


def geozarr_attributes(extent: Extent) -> dict[str, Any]:
    """For a group and for each array in it. The transform is in Affine order, from the outer corner."""
    left, _, _, top = extent.bounds
    schema = "https://raw.githubusercontent.com/zarr-conventions/{}/refs/tags/v0.1/schema.json"
    return {
        "zarr_conventions": [
            {"name": name, "uuid": uuid, "schema_url": schema.format(name)} for name, uuid in _CONVENTIONS.items()
        ],
        "proj:code": f"EPSG:{extent.zone.epsg}",
        "spatial:dimensions": ["y", "x"],
        "spatial:shape": list(extent.shape),
        "spatial:transform": [float(number) for number in (METRES, 0, left, 0, -METRES, top)],
        "spatial:bbox": [float(edge) for edge in extent.bounds],
        "spatial:registration": "pixel",
    }


def write_projected_axes(group: zarr.Group, extent: Extent) -> None:
    left, _, _, top = extent.bounds
    centres = Target.grid(extent.zone.epsg, left, top, extent.shape, METRES)
    for name, values in (("x", centres.x), ("y", centres.y)):
        write_axis(group, name, values, standard_name=f"projection_{name}_coordinate", units="m", axis=name.upper())
    _write_crs(group, extent.zone.epsg, GeoTransform=f"{left} {METRES} 0 {top} 0 {-METRES}")


def write_geographic_axes(group: zarr.Group, axes: Axes) -> None:
    write_axis(group, "latitude", np.array(axes.latitude), standard_name="latitude", units="degrees_north", axis="Y")
    write_axis(group, "longitude", np.array(axes.longitude), standard_name="longitude", units="degrees_east", axis="X")
    _write_crs(group, 4326)


def write_time_axis(group: zarr.Group, first: Month, count: int) -> None:
    days = np.array([str(month) for month in first.onwards(count)], "datetime64[D]").astype(np.int64)
    write_axis(group, "time", days, standard_name="time", units="days since 1970-01-01", calendar="proleptic_gregorian")


def write_axis(group: zarr.Group, name: str, values: NDArray[Any], **attributes: Any) -> None:
    dtype: Any = str if values.dtype.kind == "U" else values.dtype
    array = group.create_array(
        name,
        shape=values.shape,
        chunks=values.shape,
        dtype=dtype,
        dimension_names=[name],
        attributes=attributes,
        overwrite=True,
    )
    array[:] = values


def _write_crs(group: zarr.Group, epsg: int, **extra: str) -> None:
    attributes = pyproj.CRS(epsg).to_cf()
    attributes |= {"spatial_ref": attributes["crs_wkt"], **extra}
    group.create_array("spatial_ref", shape=(), dtype="int32", fill_value=0, attributes=attributes, overwrite=True)
