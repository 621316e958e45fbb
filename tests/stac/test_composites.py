import warnings

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from prestomap.stac.errors import SourceError
from prestomap.stac.months import Month
from prestomap.stac.raster import PixelGrid, transformer
from prestomap.stac.settings import LandcoverSource, OpticalSource, RadarSource, TerrainSource
from prestomap.stac.sources import landcover, optical, radar, terrain
from tests.support import scenes
from tests.support.scenes import (
    LEFT,
    NETWORK,
    TOP,
    item,
    optical_item,
    pixel_grid,
    radar_item,
    red,
    scenes_of,
    write_raster,
)


@given(st.integers(0, 999), st.integers(1, 9))
def test_the_composite_is_the_median_of_the_clear_passes(tmp_path_factory, seed, passes):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("passes")
    numbers = rng.integers(1000, 9000, (passes, 5, 6)) * (rng.random((passes, 5, 6)) > 0.1)
    classes, new = rng.integers(0, 12, numbers.shape), rng.random(passes) < 0.5
    items = [
        optical_item(
            folder, f"s{day}", numbers[day], classes[day], "05.00" if new[day] else "02.12", time=f"2020-06-0{day + 1}"
        )
        for day in range(passes)
    ]
    clear = np.isin(classes, [2, 4, 5, 6, 7, 11]) & (numbers > 0)
    with warnings.catch_warnings(action="ignore"):
        expected = np.nanmedian(np.where(clear, numbers / 1e4 - 0.1 * new[:, None, None], np.nan), axis=0)
    found = optical.composite(scenes_of(items, OpticalSource()), pixel_grid(5, 6), NETWORK)
    assert_allclose(found["B11"], expected, atol=1e-6)
    assert (found["s2_count"] == clear.sum(0)).all()


def test_overlapping_tiles_of_one_pass_have_one_vote(tmp_path):
    days = {"west": (10, 9000), "east": (10, 9000), "later": (15, 1000), "last": (20, 2000)}
    items = [optical_item(tmp_path, name, [number], time=f"2020-06-{day}") for name, (day, number) in days.items()]
    assert_allclose(red(items, 1), 0.2)


def test_a_cloud_just_beyond_the_tile_is_buffered_into_it(tmp_path):
    cloudy = optical_item(tmp_path, "a", [500] * 6, [4, 4, 4, 4, 9, 4])
    assert_allclose(red([cloudy], 4, cloud_buffer=20), [0.05, 0.05, np.nan, np.nan])


@pytest.mark.parametrize(
    ("epsg", "shift", "size"), [(32631, 3, 10), (32631, 0, 20), (32631, -10, 20), (32630, 0, 10), (32630, 0, 20)]
)
def test_each_pixel_takes_the_source_pixel_under_its_centre(tmp_path, epsg, shift, size):
    x, y = transformer(32631, epsg).transform(*np.meshgrid(pixel_grid(7, 9).x, pixel_grid(7, 9).y))
    left, top = x.min() // 20 * 20 - 40 + shift, y.max() // 20 * 20 + 40 + shift
    numbers = np.arange(2, 402).reshape(20, 20)
    expected = numbers[((top - y) // size).astype(int), ((x - left) // size).astype(int)] / 1e4
    assert_allclose(
        red([optical_item(tmp_path, "a", numbers, grid=(epsg, left, top, size))], 7, 9), expected, atol=1e-7
    )


def test_any_catalogue_is_read_through_an_asset_map(tmp_path):
    assets = {"rouge": write_raster(tmp_path / "r.tif", np.array([150, 255], "uint8"))}
    mapping = dict.fromkeys(OpticalSource.variables) | {"B04": "rouge"}
    assert_allclose(
        red([item("a", assets)], 2, assets=mapping, scale=0.002, offset=-0.1, nodata=255), [0.2, np.nan], atol=1e-7
    )


def test_radar_takes_the_median_in_decibels_of_one_direction(tmp_path):
    passes = [(0.1, "ascending"), (0.001, "ascending"), (1, "descending")]
    items = [
        radar_item(tmp_path, f"s{day}", [power], way, time=f"2020-06-0{day + 1}")
        for day, (power, way) in enumerate(passes)
    ]
    assert_allclose(scenes.decibels(items, 1), [-20], atol=1e-4)


def test_the_direction_that_covers_more_months_beats_one_with_more_passes(tmp_path):
    dates = {"ascending": ["06-01", "06-07", "06-13"], "descending": ["06-02", "07-02"]}
    items = [radar_item(tmp_path, day, [1], way, time=f"2020-{day}") for way, days in dates.items() for day in days]
    assert radar.better_direction(scenes_of(items, RadarSource()), scenes.HERE) == "descending"


def test_hh_scenes_are_left_out(tmp_path):
    assert not scenes_of([radar_item(tmp_path, "a", [1], **{"sar:polarizations": ["HH", "HV"]})], RadarSource())


@pytest.mark.parametrize(
    ("value", "units", "message"),
    [(-12, "linear", "in dB already"), (0.1, "dB", "looks like power"), (1e-7, "linear", "about -70 dB")],
)
def test_radar_in_other_units_stops_the_job(tmp_path, value, units, message):
    with pytest.raises(SourceError, match=f"sources.s1.*{message}.*came from odd"):
        scenes.decibels([radar_item(tmp_path, name, [value] * 20) for name in ("odd", "too")], 20, units=units)


def test_reflectance_left_unscaled_stops_the_job(tmp_path):
    with pytest.raises(SourceError, match=r"sources\.s2: B02 is about 900"):
        red([optical_item(tmp_path, name, [900] * 20) for name in "ab"], 20, scale=1)


@pytest.mark.parametrize(("latitude", "widening"), [(1, 1), (51, 1.5), (75, 3)])
def test_a_tilted_plane_has_its_slope_at_any_latitude_and_across_files(tmp_path, latitude, widening):
    project, size = transformer(4326, 32631).transform, np.array([widening, 1]) / 3600
    middle = np.array(project(3, latitude)) // 10 * 10
    items = []
    for name, west in (("west", 3 - 40 * size[0]), ("east", 3)):
        x, y = project(
            *np.meshgrid(west + (np.arange(40) + 0.5) * size[0], latitude + (39.5 - np.arange(80)) * size[1])
        )
        height = (500 + 0.3 * (x - middle[0]) + 0.4 * (y - middle[1])).astype("float32")
        items.append(
            item(
                name,
                {"data": write_raster(tmp_path / f"{name}.tif", height, 4326, west, latitude + 40 * size[1], size)},
            )
        )
    grid = PixelGrid.from_corner(32631, middle[0] - 100, middle[1] + 100, (20, 20))
    found = terrain.composite(scenes_of(items, TerrainSource()), grid, NETWORK)
    assert_allclose(
        found["elevation"], 500 + 0.3 * (grid.x - middle[0]) + 0.4 * (grid.y[:, None] - middle[1]), atol=0.01
    )
    assert_allclose(found["slope"], np.degrees(np.arctan(0.5)), atol=0.02)


@given(st.integers(1, 11))
def test_terrain_has_no_seam_where_tiles_meet(tmp_path_factory, split):
    heights = np.random.default_rng(split).uniform(0, 50, (20, 20)).astype("float32")
    asset = write_raster(tmp_path_factory.mktemp("dem") / "a.tif", heights, 32631, LEFT - 150, TOP + 150, 30)
    own, whole = scenes_of([item("a", {"data": asset})], TerrainSource()), pixel_grid(12, 12)
    halves = [
        terrain.composite(own, PixelGrid(32631, x, whole.y), NETWORK)["slope"] for x in np.split(whole.x, [split])
    ]
    assert_allclose(np.hstack(halves), terrain.composite(own, whole, NETWORK)["slope"], atol=1e-5)


def test_land_cover_is_dynamic_worlds_and_nodata_is_not_water(tmp_path):
    years = {"2020": [0, 80, 10, 40, 50], "2021": [70] * 5}
    items = [
        item(
            year,
            {"map": write_raster(tmp_path / f"{year}.tif", np.array(codes, "uint8"))},
            f"{year}-01-01",
            shapely.box(2, 50, 4, 52),
        )
        for year, codes in years.items()
    ]
    chosen = landcover.for_month(scenes_of(items, LandcoverSource(collection="esa-worldcover")), Month(2020, 12))
    assert_allclose(landcover.composite(chosen, pixel_grid(5), NETWORK)["landcover"], [[np.nan, 0, 1, 4, 6]])
