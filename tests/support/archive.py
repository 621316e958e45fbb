"""Synthetic scenes with the real providers' sizes, blocks, formats and items. Only a patch of each file has data."""

import random
import warnings
from copy import deepcopy
from functools import cache

import numpy as np
import rasterio
import rasterio.shutil
import shapely
from rasterio.transform import from_origin
from rasterio.warp import transform_bounds

from prestomap.stac.months import Month
from tests.support.provider import API, COPERNICUS, EARTH_SEARCH, EODATA, Holdings
from tests.support.scenes import write_raster

LAYOUTS = ("planetary-computer", "earth-search", "copernicus-data-space")
MONTH = Month(2023, 6)
EPSG = 32631
# Of the patch's middle, which lies where four blocks of every file meet.
EAST, NORTH = 512_000, 5_427_200
BANDS = ("B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B11", "B12", "SCL")
EARTH_SEARCH_KEYS = (
    "blue",
    "green",
    "red",
    "rededge1",
    "rededge2",
    "rededge3",
    "nir",
    "nir08",
    "swir16",
    "swir22",
    "scl",
)
_FINE_BANDS = ("B02", "B03", "B04", "B08")
_OPTICAL_METRES = 109_800
_RADAR_SHAPE = (21_000, 28_000)
_BLOCKS = {"planetary-computer": 512, "earth-search": 1024, "copernicus-data-space": 1024}
# Scenes and bands take turns with so many different files of each kind.
_FILES_OF_A_KIND = 3

# Each makes an item one that cannot be used.
MALFORMATIONS = (
    lambda item: item.update(assets=list(item["assets"].values())),
    lambda item: item.update(geometry=None, bbox=None),
    lambda item: item.update(geometry={"type": "Polygon", "coordinates": [[[1, 2]]]}, bbox=None),
    lambda item: item["properties"].update(datetime="in June"),
    lambda item: next(iter(item["assets"].values())).update(href=None),
    lambda item: next(iter(item["assets"].values())).update({"raster:scale": "small"}),
    lambda item: item["assets"].pop(next(iter(item["assets"]))),
)


class Archive:
    """One month of one provider's Sentinel-2, with the Planetary Computer's radar and elevation, and AgERA5.

    Args:
        patch: The side in 10 m pixels of the data. The `region` is its middle `side` pixels.
        shrink: Divides the files' sides, to write them sooner.
    """

    def __init__(self, folder, layout, patch=96, side=64, optical=5, radar=4, shrink=1):
        self.folder = folder
        self.layout = layout
        self.patch = patch
        self.side = side
        self.shrink = shrink
        self.holdings = Holdings()
        self.optical = {f"S2_{number}": number for number in range(optical)}
        self.radar = {f"S1_{number}": number for number in range(radar)}
        self._file = cache(self._write)
        for name, number in self.optical.items():
            self._add_optical(name, number)
        for name, number in self.radar.items():
            self._add_radar(name, number)
        self._add_elevation()
        self.holdings.add_agera5(folder, [MONTH])

    @property
    def region(self):
        half = self.side * 5
        return shapely.box(EAST - half, NORTH - half, EAST + half, NORTH + half)

    def expected(self, without=()):
        """The region's composite by NumPy, as if some scenes did not exist."""
        optical = [number for name, number in self.optical.items() if name not in without]
        radar = [number for name, number in self.radar.items() if name not in without]
        offset = 0 if self.layout == "earth-search" else 0.1
        is_clear = np.array([self._in_region("SCL", number) == 4 for number in optical])
        passes = {
            band: np.where(is_clear, [self._in_region(band, number) / 1e4 - offset for number in optical], np.nan)
            for band in BANDS[:-1]
        }
        passes |= {name: 10 * np.log10([self._in_region(name, number) for number in radar]) for name in ("VV", "VH")}
        with warnings.catch_warnings(action="ignore"):
            return {name: np.nanmedian(values, axis=0) for name, values in passes.items()} | {
                "s2_count": is_clear.sum(0)
            }

    def damaged(self, seed):
        """Holdings in which each satellite has a scene that has lost a file and a malformed one; and their ids."""
        draws = random.Random(seed)
        holdings = deepcopy(self.holdings)
        items = {item["id"]: item for listed in holdings.items.values() for item in listed}
        lost = [draws.choice(sorted(self.optical)), draws.choice(sorted(self.radar))]
        for name in lost:
            del holdings.files[draws.choice([url for url in holdings.files if f"/{name}/" in url])]
        malformed = [draws.choice(sorted(set(scenes) - set(lost))) for scenes in (self.optical, self.radar)]
        for name in malformed:
            draws.choice(MALFORMATIONS)(items[name])
        return holdings, lost + malformed

    def _kind(self, variable, number):
        if variable in ("VV", "VH"):
            return "radar", (number + (variable == "VH")) % _FILES_OF_A_KIND
        kind = "classes" if variable == "SCL" else "fine" if variable in _FINE_BANDS else "coarse"
        return kind, (number + BANDS.index(variable)) % _FILES_OF_A_KIND

    def _numbers(self, kind, variant):
        draws = np.random.default_rng([len(kind), variant])
        shape = (self.patch // (1 if kind in ("fine", "radar") else 2),) * 2
        if kind == "classes":
            return draws.choice(np.array([4, 9], "uint8"), shape, p=[0.7, 0.3])
        return (
            draws.uniform(0.01, 0.3, shape).astype("f4") if kind == "radar" else draws.integers(1200, 5000, shape, "u2")
        )

    def _in_region(self, variable, number):
        numbers = self._numbers(*self._kind(variable, number))
        repeats = self.patch // len(numbers)
        inner = slice((self.patch - self.side) // 2, (self.patch + self.side) // 2)
        return numbers.repeat(repeats, 0).repeat(repeats, 1)[inner, inner]

    def _bounds(self, kind):
        height, width = np.array(_RADAR_SHAPE) * 10 if kind == "radar" else (_OPTICAL_METRES,) * 2
        left, top = EAST - 20_480, NORTH + 20_480
        return left, top - height // self.shrink // 20 * 20, left + width // self.shrink // 20 * 20, top

    def _write(self, kind, variant):
        numbers = self._numbers(kind, variant)
        metres = 10 * self.patch // len(numbers)
        left, bottom, right, top = self._bounds(kind)
        first = 20_480 // metres - len(numbers) // 2
        block = 512 if kind == "radar" else _BLOCKS[self.layout]
        plain = self.folder / "plain.tif"
        self.folder.mkdir(parents=True, exist_ok=True)
        with rasterio.open(
            plain, "w", "GTiff", (right - left) // metres, (top - bottom) // metres, 1, EPSG,
            from_origin(left, top, metres, metres), numbers.dtype, -32768 if kind == "radar" else 0,
            tiled=True, sparse_ok=True,
        ) as file:  # fmt: skip
            file.write(numbers, 1, window=((first, first + len(numbers)),) * 2)
        if self.layout == "copernicus-data-space" and kind != "radar":
            path = self.folder / f"{kind}{variant}.jp2"
            options = {"reversible": True, "quality": 100, "blockxsize": block, "blockysize": block}
            with rasterio.Env(GDAL_PAM_ENABLED=False):
                rasterio.shutil.copy(plain, path, driver="JP2OpenJPEG", **options)
        else:
            path = self.folder / f"{kind}{variant}.tif"
            options = {"compress": "deflate", "level": 1, "blocksize": block, "overviews": "NONE", "sparse_ok": True}
            rasterio.shutil.copy(plain, path, driver="COG", **options)
        return path

    def _add_item(self, api, collection, name, bounds, day, assets, **properties):
        """With assets and links that are never used, as real items have."""
        outline = shapely.box(*transform_bounds(EPSG, 4326, *bounds))
        item = {
            "type": "Feature",
            "id": name,
            "collection": collection,
            "geometry": shapely.geometry.mapping(outline),
            "bbox": outline.bounds,
            "properties": {"datetime": f"{MONTH}-{day:02}T10:00:00Z", "platform": "a"} | properties,
            "assets": assets | {f"other{number}": {"href": "https://unused/" + "x" * 200} for number in range(12)},
            "links": [{"rel": "self", "href": "https://unused/" + "x" * 200}] * 5,
        }
        self.holdings.items.setdefault((api, collection), []).append(item)

    def _add_optical(self, name, number):
        assets = {}
        for band, key in zip(BANDS, EARTH_SEARCH_KEYS, strict=True):
            scaling = {} if band == "SCL" else {"scale": 0.0001, "offset": -0.1}
            if self.layout == "planetary-computer":
                url = f"sentinel2l2a01.blob.core.windows.net/sentinel2-l2/{name}/{band}.tif"
                assets[band] = {"href": f"https://{url}"}
            elif self.layout == "earth-search":
                url = f"sentinel-cogs.s3.us-west-2.amazonaws.com/sentinel-s2-l2a-cogs/{name}/{band}.tif"
                assets[key] = {"href": f"https://{url}", "raster:bands": [{"nodata": 0} | scaling]}
            else:
                url = f"{EODATA}/eodata/Sentinel-2/{name}/{band}.jp2"
                declared = {f"raster:{field}": value for field, value in scaling.items()}
                href = f"s3://{url.removeprefix(f'{EODATA}/')}"
                assets[f"{band}_{10 if band in _FINE_BANDS else 20}m"] = {"href": href, "nodata": 0} | declared
            self.holdings.files[url] = self._file(*self._kind(band, number))
        api, properties = {
            "planetary-computer": (API, {"s2:processing_baseline": "05.09"}),
            "earth-search": (EARTH_SEARCH, {"s2:processing_baseline": "05.09", "earthsearch:boa_offset_applied": True}),
            "copernicus-data-space": (COPERNICUS, {"processing:version": "05.09"}),
        }[self.layout]
        self._add_item(api, "sentinel-2-l2a", name, self._bounds("fine"), 1 + 2 * number, assets, **properties)

    def _add_radar(self, name, number):
        assets = {}
        for polarisation in ("VV", "VH"):
            url = f"sentinel1euwestrtc.blob.core.windows.net/sentinel1-grd-rtc/{name}/{polarisation}.rtc.tiff"
            assets[polarisation.lower()] = {"href": f"https://{url}", "raster:bands": [{"nodata": -32768}]}
            self.holdings.files[url] = self._file(*self._kind(polarisation, number))
        properties = {"sat:orbit_state": "ascending", "sar:instrument_mode": "IW", "sar:polarizations": ["VV", "VH"]}
        self._add_item(API, "sentinel-1-rtc", name, self._bounds("radar"), 2 + 3 * number, assets, **properties)

    def _add_elevation(self):
        url = "elevationeuwest.blob.core.windows.net/copernicus-dem/DEM.tif"
        heights = np.add.outer(np.arange(600), np.arange(600)).astype("float32")
        write_raster(self.folder / "dem.tif", heights, 4326, 2.7, 49.3, 1 / 600, overviews=(2,))
        self.holdings.files[url] = self.folder / "dem.tif"
        bounds = transform_bounds(4326, EPSG, 2.71, 48.31, 3.69, 49.29)
        self._add_item(API, "cop-dem-glo-30", "DEM", bounds, 1, {"data": {"href": f"https://{url}"}})
