"""Every recorded item gives the right assets, offset and footprint, or a clear refusal."""

import json

import pytest
import shapely

from prestomap.stac import inventory, settings
from prestomap.stac.errors import SourceError
from prestomap.stac.item import Item
from prestomap.stac.sources import weather_scenes

# The start of an id: its offset, and what the hrefs of B08 and B8A hold.
OPTICAL = {
    "S2A_MSIL2A_20230216": (-0.1, "B08_10m.tif", "B8A_20m.tif"),
    "S2B_MSIL2A_20200705T101559_R065": (0, "B08_10m.tif", "B8A_20m.tif"),
    "S2B_MSIL2A_20250312": (-0.1, "B08_10m.tif", "B8A_20m.tif"),
    "S2A_32TMT_20200305_0": (0, "B08.tif", "B8A.tif"),
    "S2A_32TMT_20200305_1": (0, "B08.tif", "B8A.tif"),
    "S2B_24MUV_20250731_0_L2A": (0, "B08.tif", "B8A.tif"),
    "S2A_T13TDE": (-0.1, "B08.tif", "B8A.tif"),
    "S2B_T24MUV": (-0.1, "B08.tif", "B8A.tif"),
    "S2B_MSIL2A_20200705T101559_N0500": (-0.1, "B08_10m.jp2", "B8A_20m.jp2"),
    "S2C_MSIL2A": (-0.1, "B08_10m.jp2", "B8A_20m.jp2"),
    "S2A_OPER_MSI": (-0.1, "B08.jp2", "B8A.jp2"),
}


def items(data, *collections):
    paths = [path for name in collections for path in sorted(data.glob(f"stac/*/items/{name}/*.json"))]
    assert paths
    return [Item(json.loads(path.read_text()), str(path)) for path in paths]


def only_scene(item, source):
    (scene,), left_out = inventory.harmonise([item], source)
    assert not left_out
    return scene


def test_sentinel_2(data):
    found = items(data, "sentinel-2-l2a", "sentinel-2-c1-l2a", "sentinel-s2-l2a")
    assert len(found) == len(OPTICAL)
    for item in found:
        offset, nir, narrow = next(facts for start, facts in OPTICAL.items() if item.id.startswith(start))
        assets = only_scene(item, settings.OpticalSource()).assets
        assert assets["B08"].href.endswith(nir)
        assert assets["B8A"].href.endswith(narrow)
        assert "SCL" in assets["SCL"].href
        assert {(each.scale, each.offset, each.nodata) for name, each in assets.items() if name != "SCL"} == {
            (1e-4, offset, 0)
        }


def test_level_1c_and_grd_are_refused_with_the_reason(data):
    with pytest.raises(SourceError, match="no scene classification"):
        inventory.harmonise(items(data, "sentinel-2-l1c"), settings.OpticalSource())
    for item in items(data, "sentinel-1-grd"):
        with pytest.raises(SourceError, match="uncalibrated"):
            inventory.harmonise([item], settings.RadarSource())


def test_rtc_is_linear_power_with_a_direction(data):
    for item in items(data, "sentinel-1-rtc"):
        scene = only_scene(item, settings.RadarSource())
        assert scene.direction == item.properties["sat:orbit_state"]
        for name, asset in scene.assets.items():
            assert (asset.href.endswith(f"{name.lower()}.rtc.tiff"), asset.units, asset.nodata) == (
                True,
                "linear",
                -32768,
            )


def test_terrain_is_in_metres_and_zero_is_a_height(data):
    for item in items(data, "cop-dem-glo-30", "nasadem"):
        asset = only_scene(item, settings.TerrainSource()).assets["elevation"]
        assert (asset.href.endswith(".tif"), asset.units, asset.nodata) == (True, "m", -32768)


def test_land_cover_has_its_own_legend_and_year(data):
    for item in items(data, "esa-worldcover", "io-lulc-annual-v02"):
        scene = only_scene(item, settings.LandcoverSource())
        crops, year = (40, 2021) if item.id.startswith("ESA") else (5, 2023)
        assert (scene.assets["landcover"].legend[crops], scene.time.year) == (4, year)
        assert 0 not in scene.assets["landcover"].legend


def test_era5_gives_the_mean_temperature_and_not_the_hourly_maximum(data):
    stores = weather_scenes.stores_of(items(data, "era5-pds"), settings.WeatherSource())
    root = "https://cpdataeuwest.blob.core.windows.net/era5/ERA5/2020/12"
    assert {variables: asset.href for _, asset, variables in stores} == {
        ("temperature_2m",): f"{root}/air_temperature_at_2_metres.zarr",
        ("total_precipitation",): f"{root}/precipitation_amount_1hour_Accumulation.zarr",
    }


def test_footprints_stay_where_the_scenes_are(data):
    for item in items(data, "*"):
        outline = item.footprint
        assert outline.is_valid
        assert shapely.box(-180, -90, 180, 90).covers(outline)
        if not item.id.startswith("era5"):
            assert 0 < outline.area < 60, item.id
        west, south, east, north = item.json["bbox"]
        if 0 < east - west < 180:
            assert outline.representative_point().within(shapely.box(west, south, east, north)), item.id
        elif not item.id.startswith("era5"):
            assert not outline.intersects(shapely.box(-160, -90, 160, 90)), item.id
