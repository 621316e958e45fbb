"""One layer of one square as a cloud-optimised GeoTIFF, written window by window."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from numpy.typing import NDArray
from rasterio.windows import Window

from prestomap.pipeline.grid import Box
from prestomap.pipeline.results.colours import class_colours, rgb
from prestomap.pipeline.results.exporting.confidence import ConfidenceLayer
from prestomap.pipeline.results.exporting.tiles import ExportTile
from prestomap.pipeline.results.published import read_window, values_at
from prestomap.pipeline.storage.layers import Layer
from prestomap.pipeline.storage.records import File, Writer
from prestomap.pipeline.storage.store import Store
from prestomap.stac.raster import transformer

_BLOCK = 512
_CACHE_BYTES = 256 * 2**20
_SCRATCH_LAYOUT = {
    "tiled": True,
    "blockxsize": _BLOCK,
    "blockysize": _BLOCK,
    "compress": "zstd",
    "zstd_level": 1,
    "bigtiff": "yes",
}
# Each column of an attribute table: its name, and GDAL's numbers for its type and usage.
_TABLE_COLUMNS = [("Value", 0, 5), ("Class", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8)]
# The attribute of a layer that chooses its own classes' colours.
COLOURS = "class_colours"

# Gives the packed numbers of a box of a file's own pixels.
ReadBox = Callable[[Box], NDArray[Any]]


def write_cog(tile: ExportTile, layer: Layer, store: Store, writer: Writer) -> None:
    tags = {"period": store.manifest.period, "version": store.manifest.entries[layer.product].version}
    write_raster(tile, layer, lambda box: _numbers(tile, box, layer, store), tags, writer)


def write_raster(tile: ExportTile, layer: Layer, read: ReadBox, tags: Mapping[str, str], writer: Writer) -> None:
    """A layer that need not be in any store."""
    folder = writer.records.output
    file = tile.file(layer)
    with tempfile.TemporaryDirectory(prefix="prestomap-") as scratch, rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES):
        plain = Path(scratch, "plain.tif")
        optimised = Path(scratch, "cog.tif")
        _write_plain(plain, tile, layer, read, tags)
        options = {"compress": "deflate", "predictor": "no" if layer.class_names else "yes", "bigtiff": "if_safer"}
        rasterio.shutil.copy(plain, optimised, driver="COG", resampling=_resampling(layer), **options)
        folder.fs.put_file(str(optimised), folder.url(file))
        writer.note(file, File(optimised.stat().st_size))
    if _legend(layer):
        writer.write(f"{file}.aux.xml", _attribute_table(layer))


def _resampling(layer: Layer) -> str:
    if layer.role in ("embedding", "scale"):  # An embedding's numbers mean something only with that same pixel's scale.
        return "nearest"
    return "mode" if layer.class_names else "average"


def _legend(layer: Layer) -> dict[int, tuple[int, ...]]:
    """Each code's colour, for a layer with one class a pixel."""
    names = {} if layer.extra_dim else layer.class_names
    colours = layer.attributes.get(COLOURS) or class_colours(list(names.values()))
    return dict(zip(names, map(rgb, colours), strict=True))


def _write_plain(path: Path, tile: ExportTile, layer: Layer, read: ReadBox, tags: Mapping[str, str]) -> None:
    height, width = tile.box.shape
    bands = [str(band) for band in layer.extra_coords or [layer.attributes["long_name"]]]
    profile = {"width": width, "height": height, "count": len(bands), "dtype": layer.dtype, "nodata": layer.fill}
    with rasterio.open(
        path, "w", "GTiff", crs=tile.epsg, transform=tile.transform, **profile, **_SCRATCH_LAYOUT
    ) as file:
        file.descriptions = bands
        file.scales = [layer.scale or 1] * len(bands)
        file.update_tags(**tags)
        if layer.attributes.get("approximate"):
            file.update_tags(approximate="true")
        if _legend(layer):
            file.write_colormap(1, {code: (*colour, 255) for code, colour in _legend(layer).items()})
            file.update_tags(1, **{f"CLASS_{code}": name for code, name in layer.class_names.items()})
        for square in tile.box.squares(_BLOCK):
            box = tile.box.overlap(square) or square
            numbers = read(box).reshape(len(bands), *box.shape)
            file.write(numbers, window=Window.from_slices(*tile.box.window(box)))


def _numbers(tile: ExportTile, box: Box, layer: Layer, store: Store) -> NDArray[Any]:
    """Packed, for a box of the file's own pixels."""
    if isinstance(layer, ConfidenceLayer):
        return layer.pick(_numbers(tile, box, layer.classes, store), _numbers(tile, box, layer.probabilities, store))
    if tile.zone:
        return read_window(store, layer, tile.zone, box, packed=True)
    x, y = np.meshgrid(np.arange(box.west, box.east) + 0.5, np.arange(box.north, box.south, -1) - 0.5)
    lon, lat = transformer(tile.epsg, 4326).transform(x.ravel() * tile.size, y.ravel() * tile.size)
    return layer.pack(values_at(store, layer, lon, lat))


def _attribute_table(layer: Layer) -> bytes:
    """GDAL's side file, from which QGIS and ArcGIS take a legend."""
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    table = ElementTree.SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
    for index, column in enumerate(_TABLE_COLUMNS):
        definition = ElementTree.SubElement(table, "FieldDefn", index=str(index))
        for tag, value in zip(("Name", "Type", "Usage"), column, strict=True):
            ElementTree.SubElement(definition, tag).text = str(value)
    for index, (code, colour) in enumerate(_legend(layer).items()):
        row = ElementTree.SubElement(table, "Row", index=str(index))
        for cell in (code, layer.class_names[code], *colour):
            ElementTree.SubElement(row, "F").text = str(cell)
    return bytes(ElementTree.tostring(root, "utf-8"))
