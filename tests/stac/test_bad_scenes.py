"""Bad pixels are masked, a bad scene is left out, and only a bad source stops the job."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from prestomap.stac import dropping
from prestomap.stac.errors import ReadError, SourceError
from prestomap.stac.months import Month
from prestomap.stac.raster import PixelGrid
from prestomap.stac.sensor import CompositeRequest
from prestomap.stac.settings import OpticalSource, RadarSource, TerrainSource
from tests.support import scenes
from tests.support.scenes import LEFT, NETWORK, TOP, optical_item, pixel_grid, radar_item, red, write_raster

NAN = np.nan
SHAPE = (24, 24)


def composited(items, source=None, grid=None):
    source = source or OpticalSource()
    grid = grid or pixel_grid(*SHAPE)
    directions = {"ascending": np.ones(grid.shape, bool)}
    used = scenes.scenes_of(items, source)
    return dropping.composite(CompositeRequest(source, used, Month(2020, 6), grid, NETWORK, directions))


def flat(folder, day, number=500, **fields):
    return optical_item(folder, f"day{day}", np.full(SHAPE, number), time=f"2020-06-{day:02}", **fields)


def with_band(item, band, asset):
    return item | {"assets": item["assets"] | {band: asset}}


@pytest.mark.parametrize(("baseline", "clean"), [("05.00", 1800), ("02.12", 800)])
def test_the_number_1_along_a_swaths_edge_is_no_reflectance(tmp_path, baseline, clean):
    fringed = optical_item(tmp_path, "a", [1, 1, clean], baseline=baseline)
    other = optical_item(tmp_path, "b", [clean, 0, clean], baseline=baseline, time="2020-06-20")
    assert_allclose(red([fringed, other], 3), [0.08, NAN, 0.08], atol=1e-7)


def test_over_water_the_number_1_of_an_old_scene_is_the_darkest_reflectance(tmp_path):
    assert_allclose(red([optical_item(tmp_path, "a", [1, 1, 1], [6, 2, 4])], 3), [1e-4, 1e-4, NAN], atol=1e-7)


def test_over_plants_the_number_1_of_an_old_scene_is_the_darkest_blue(tmp_path):
    made = composited([optical_item(tmp_path, "a", [1, 1], [4, 5])])
    assert_allclose(made.values["B02"][0, :2], [1e-4, NAN], atol=1e-7)


def test_an_edge_does_not_darken_a_coarse_pixel(tmp_path):
    item = optical_item(tmp_path, "a", [[1, 800, 1, 1], [800, 800, 1, 1]], [[4, 4, 6, 6]] * 2)
    grid = PixelGrid.from_corner(32631, LEFT, TOP, (1, 2), 20)
    assert_allclose(composited([item], grid=grid).values["B04"], [[0.08, 1e-4]], atol=1e-7)


@pytest.mark.parametrize(("fill", "dtype"), [(-9999, "int16"), (-32768, "int16"), (65535, "uint16"), (-3.4e38, "f4")])
def test_a_fill_that_is_not_declared_is_missing_however_much_of_the_scene_it_is(tmp_path, fill, dtype):
    numbers = np.where(np.arange(24) < 20, fill, np.full(SHAPE, 500)).astype(dtype)
    item = flat(tmp_path, 1)
    for band in ("B02", "B03", "B04"):
        item = with_band(item, band, write_raster(tmp_path / "filled.tif", numbers))
    made = composited([item])
    assert not made.dropped
    assert_allclose(made.values["B04"][0], [NAN] * 20 + [0.05] * 4)


@given(st.integers(0, 255))
def test_only_the_classes_that_are_known_to_be_clear_count(tmp_path_factory, code):
    item = optical_item(tmp_path_factory.mktemp("classes"), "a", [500], code)
    assert np.isfinite(red([item], 1)) == (code in (2, 4, 5, 6, 7, 11))


def test_a_radar_border_is_masked_in_both_polarisations_and_calm_water_is_not(tmp_path):
    item = radar_item(tmp_path, "a", [1e-5, 10**-4.2, 0.002, 0.1, 65535])
    item = with_band(item, "vh", write_raster(tmp_path / "vh.tif", np.float32([1e-6, 1e-4, 10**-4.5, 0.01, 65535])))
    made = composited([item], RadarSource(), pixel_grid(5)).values
    assert_allclose(made["VV"][0], [NAN, NAN, -26.99, -10, NAN], atol=0.01)
    assert_allclose(made["VH"][0], [NAN, NAN, -45, -20, NAN], atol=0.01)
    assert_array_equal(made["s1_count"][0], [0, 0, 1, 1, 0])


def test_a_void_that_is_not_declared_is_not_interpolated_into_the_terrain(tmp_path):
    heights = np.where(np.arange(24) < 16, -9999, np.full(SHAPE, 120)).astype("int16")
    item = scenes.item("a", {"data": write_raster(tmp_path / "a.tif", heights)})
    assert_allclose(composited([item], TerrainSource()).values["elevation"][5], [NAN] * 16 + [120] * 8)


@pytest.mark.parametrize("around", ["land", "cloud"])
@pytest.mark.parametrize("side", [6, 24])
def test_a_dark_lake_stops_nothing_whatever_the_tile(tmp_path, around, side):
    is_lake = np.zeros(SHAPE, bool)
    is_lake[:6, :6] = True
    classes = np.where(is_lake, 6, 4 if around == "land" else 9)
    numbers = np.where(is_lake, 450, 1800)
    items = [optical_item(tmp_path, f"day{day}", numbers, classes, "05.00", time=f"2020-06-0{day}") for day in (1, 5)]
    made = composited(items, grid=pixel_grid(side, side))
    assert not made.dropped
    assert (made.values["B02"][:6, :6] == 0).all()


def test_a_snowfield_is_used(tmp_path):
    assert_allclose(composited([flat(tmp_path, 1, 17_000, classes=11)]).values["B02"], 1.7)


def _as_text(path):
    path.write_text("<html>Not here</html>")
    return {"href": str(path)}


ODD_FILES = {
    "as reflectance": lambda path: write_raster(path, np.full(SHAPE, 0.09, "float32")),
    "of 8 bits": lambda path: write_raster(path, np.full(SHAPE, 30, "uint8")),
    "of a quarter of the size": lambda path: write_raster(path, np.full((12, 12), 900, "uint16")),
    "in another zone": lambda path: write_raster(path, np.full(SHAPE, 900, "uint16"), 32632),
    "without a CRS": lambda path: write_raster(path, np.full(SHAPE, 900, "uint16"), None),
    "not a raster": _as_text,
    "gone": lambda path: {"href": str(path)},
}


@pytest.mark.parametrize("fault", ODD_FILES)
@pytest.mark.parametrize("side", [4, 24])
def test_a_scene_with_one_odd_band_is_left_out_whole(tmp_path, fault, side):
    odd = with_band(flat(tmp_path, 5, 900), "B11", ODD_FILES[fault](tmp_path / "odd.tif"))
    made = composited([flat(tmp_path, 1), odd], grid=pixel_grid(side, side))
    assert list(made.dropped) == ["day5"]
    assert not made.starved.any()
    assert_allclose(made.values["B04"], 0.05)
    assert_array_equal(made.values["s2_count"], 1)


def test_a_scene_whose_classes_are_in_another_zone_is_named_and_not_taken_for_cloud(tmp_path):
    odd = with_band(flat(tmp_path, 5), "SCL", write_raster(tmp_path / "odd.tif", np.full(SHAPE, 4, "uint8"), 32632))
    assert "do not cover the same ground" in str(composited([flat(tmp_path, 1), odd]).dropped["day5"])


def test_one_scene_in_other_units_is_left_out_and_several_stop_the_job(tmp_path):
    good = radar_item(tmp_path, "good", np.full(SHAPE, 0.1), time="2020-06-01")
    odd = [radar_item(tmp_path, f"odd{day}", np.full(SHAPE, -12), time=f"2020-06-{day}") for day in (10, 20)]
    made = composited([good, odd[0]], RadarSource())
    assert "in dB already" in str(made.dropped["odd10"])
    assert_allclose(made.values["VV"], -10)
    with pytest.raises(SourceError, match=r"sources\.s1.*in dB already.*came from odd10, odd20") as raised:
        composited(odd, RadarSource())
    assert not isinstance(raised.value, ReadError)


def test_an_offset_that_is_taken_off_twice_stops_the_job(tmp_path):
    with pytest.raises(SourceError, match=r"sources\.s2: B02 is about -0\.07 reflectance"):
        composited([flat(tmp_path, day, 300) for day in (1, 5)], OpticalSource(offset=-0.1))


def test_pixels_that_lose_over_half_of_their_scenes_are_starved(tmp_path):
    lon, _ = scenes.lonlat(pixel_grid(1, 4000))
    west = shapely.box(2.9, 50.4, lon[0, 1000], 50.6)
    wide = np.full((1, 4000), 500)
    lost = optical_item(tmp_path, "lost", wide, outline=shapely.box(2.9, 50.4, 3.7, 50.6))
    lost = with_band(lost, "B08", {"href": str(tmp_path / "gone.tif")})
    partial = optical_item(tmp_path, "west", wide, time="2020-06-20", outline=west)
    starved = composited([lost, partial], grid=pixel_grid(1, 4000)).starved[0]
    assert not starved[:1000].any()
    assert starved[1100:].all()
