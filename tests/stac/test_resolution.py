"""Composites at 20, 30 and 60 m, against block means of the numbers that were written. See `docs/sources.md`."""

import numpy as np
import pytest
import rasterio
import shapely
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter

from prestomap.stac import coarse, parts
from prestomap.stac.bands import OPTICAL
from prestomap.stac.raster import PixelGrid, transformer
from prestomap.stac.scene import Asset
from prestomap.stac.settings import LandcoverSource, OpticalSource, RadarSource, TerrainSource
from tests.support.scenes import EPSG, NETWORK, composite, item, write_raster
from tests.support.servers import file_reply, serve

# A corner of the grid at every resolution, and the side of the ground that most tests use, in 10 m pixels.
LEFT = 499_980
TOP = 5_599_980
SIDE = 72
RESOLUTIONS = pytest.mark.parametrize("resolution", [20, 30, 60])


def grid(resolution, side=SIDE):
    return PixelGrid.from_corner(EPSG, LEFT, TOP, (side * 10 // resolution,) * 2, resolution)


def blocks(image, resolution):
    """(y, x, the 10 m pixels of that coarse pixel)."""
    factor = resolution // 10
    side = len(image) // factor
    return image.reshape(side, factor, side, factor).swapaxes(1, 2).reshape(side, side, -1)


def texture(seed, side=SIDE):
    """From 0 to 1, in patches some 100 m across."""
    smooth = gaussian_filter(np.random.default_rng(seed).random((side, side)), 3)
    return (smooth - smooth.min()) / np.ptp(smooth)


def write(path, values, size=10, **options):
    return write_raster(path, values, **{"left": LEFT, "top": TOP, "size": size} | options)


def optical_item(folder, numbers, classes=None, day=10, nodata=0, **options):
    """`classes` covers the same ground as `numbers`, at a resolution of its own. The default is clear, at 20 m."""
    if classes is None:
        classes = np.full((len(numbers) // 2,) * 2, 4)
    band = write(folder / f"{day}.tif", numbers.astype("uint16"), nodata=nodata, **options)
    options.pop("overviews", None)
    mask = write(folder / f"{day}-scl.tif", classes.astype("uint8"), 10 * len(numbers) // len(classes), **options)
    assets = dict.fromkeys(OPTICAL, band) | {"SCL": mask}
    return item(f"s{day}", assets, f"2020-06-{day}", **{"s2:processing_baseline": "02.12"})


def radar_item(folder, values, day=10, **options):
    asset = write(folder / f"radar{day}.tif", values.astype("float32"), **options)
    return item(f"radar{day}", {"vv": asset, "vh": asset}, f"2020-06-{day}", **{"sat:orbit_state": "ascending"})


def test_padding_keeps_the_resolution():
    padded = PixelGrid.from_corner(EPSG, 600, 900, (1, 2), 30).padded(1)
    assert (padded.x.tolist(), padded.y.tolist(), padded.resolution) == ([585, 615, 645, 675], [915, 885, 855], 30)


@pytest.mark.parametrize(
    ("resolution", "overviews", "tolerance"),
    [(20, (), 1e-6), (30, (), 1e-6), (60, (), 1e-6), (20, (2, 4), 1e-4), (60, (2, 4), 1e-4), (30, (2, 4), 0.01)],
)
def test_one_pass_is_the_block_mean_of_reflectance(tmp_path, resolution, overviews, tolerance):
    numbers = np.rint(500 + 3000 * texture(0))
    found = composite(OpticalSource(), [optical_item(tmp_path, numbers, overviews=overviews)], grid(resolution))
    assert_allclose(found["B04"], blocks(numbers / 1e4, resolution).mean(-1), atol=tolerance)
    assert (found["s2_count"] == 1).all()


@RESOLUTIONS
def test_several_passes_are_close_to_the_block_mean_of_the_10_m_composite(tmp_path, resolution):
    rng = np.random.default_rng(0)
    passes = {day: np.rint(600 + 3000 * texture(0) + rng.normal(0, 100, (SIDE, SIDE))) for day in range(10, 15)}
    items = [optical_item(tmp_path, numbers, day=day, overviews=(2, 4)) for day, numbers in passes.items()]
    expected = blocks(np.median(list(passes.values()), axis=0) / 1e4, resolution).mean(-1)
    difference = abs(composite(OpticalSource(), items, grid(resolution))["B04"] - expected)
    assert difference.mean() < 0.003
    assert difference.max() < 0.015


@RESOLUTIONS
@pytest.mark.parametrize("mask_resolution", [10, 20])
def test_no_cloud_reaches_a_coarse_pixel(tmp_path, resolution, mask_resolution):
    cloudy_cells = np.random.default_rng(1).random((SIDE * 10 // mask_resolution,) * 2) < 0.02
    cloud = np.kron(cloudy_cells, np.ones((mask_resolution // 10,) * 2, bool))
    scene = optical_item(tmp_path, np.where(cloud, 9000, 500), np.where(cloudy_cells, 9, 4), overviews=(2, 4))
    found = composite(OpticalSource(), [scene], grid(resolution))
    assert_allclose(found["B04"], np.where(blocks(cloud, resolution).any(-1), np.nan, 0.05))


@RESOLUTIONS
def test_a_cloud_beyond_the_grid_is_buffered_in_metres(tmp_path, resolution):
    classes = np.full((SIDE, SIDE), 4)
    classes[20, 40] = 9
    scene = optical_item(tmp_path, np.full((SIDE, SIDE), 500), classes)
    rows, columns = np.indices((36, 36))
    near_cloud = 10 * np.hypot(rows - 20, columns - 40) <= 130
    found = composite(OpticalSource(cloud_buffer=130), [scene], grid(resolution, side=36))
    assert_array_equal(found["s2_count"] == 0, blocks(near_cloud, resolution).any(-1))


@pytest.mark.parametrize("nodata", [0, None])
def test_fill_does_not_darken_a_scenes_edge_whether_or_not_the_file_declares_it(tmp_path, nodata):
    numbers = np.full((SIDE, SIDE), 500)
    numbers[:, :11] = 0
    numbers[:, 12] = 0
    found = composite(OpticalSource(), [optical_item(tmp_path, numbers, nodata=nodata, overviews=(2, 4))], grid(60))
    assert_allclose(found["B04"][0, :4], [np.nan, np.nan, 0.05, 0.05])


def test_an_overview_is_scaled_as_its_file_declares(tmp_path):
    asset = write(tmp_path / "a.tif", np.full((SIDE, SIDE), 100, "uint16"), overviews=(2,))
    with rasterio.open(asset["href"], "r+", IGNORE_COG_LAYOUT_BREAK="YES") as file:
        file.scales = [0.5]
        file.offsets = [3]
    assert_allclose(coarse.read_mean(Asset(**asset), grid(60), NETWORK), 53)


@pytest.mark.parametrize(
    ("resolution", "units", "overviews"),
    [(30, "linear", ()), (20, "linear", (2, 4)), (60, "linear", (2, 4)), (30, "dB", (2, 4)), (60, "dB", (2, 4))],
)
def test_radar_is_averaged_as_power(tmp_path, resolution, units, overviews):
    power = 0.001 + np.random.default_rng(0).exponential(0.1, (SIDE, SIDE))
    scene = radar_item(tmp_path, power if units == "linear" else 10 * np.log10(power), overviews=overviews)
    found = composite(RadarSource(units=units), [scene], grid(resolution))
    assert_allclose(found["VV"], 10 * np.log10(blocks(power, resolution).mean(-1)), atol=1e-3)


@pytest.mark.parametrize(
    ("resolution", "pass_count", "bias"), [(30, 1, 0.05), (20, 3, 0.3), (30, 3, 0.3), (60, 3, 0.3)]
)
def test_speckle_keeps_radar_within_half_a_decibel_of_the_block_mean(tmp_path, resolution, pass_count, bias):
    looks = 4.4
    speckle = np.random.default_rng(0).gamma(looks, 1 / looks, (pass_count, SIDE, SIDE))
    passes = (0.02 + 0.2 * texture(0)) * speckle
    items = [radar_item(tmp_path, power, day, overviews=(2, 4)) for day, power in enumerate(passes, start=10)]
    expected = 10 * np.log10(blocks(np.median(passes, axis=0), resolution).mean(-1))
    difference = composite(RadarSource(), items, grid(resolution))["VV"] - expected
    assert abs(difference).mean() < 0.5
    assert abs(difference.mean()) < bias


@RESOLUTIONS
def test_a_valley_has_its_height_and_slope_in_the_right_place(tmp_path, resolution):
    """The ground is 100 + 0.001 d^2 metres high at d metres east or west of its floor, and rises 0.1 to the north."""

    def from_floor(x):
        return x - (LEFT + 250)

    def height(pixels):
        return 100 + 0.001 * from_floor(pixels.x) ** 2 + 0.1 * (pixels.y[:, None] - TOP)

    cells = PixelGrid.from_corner(EPSG, LEFT - 100, TOP + 100, (SIDE + 20, SIDE + 20))
    asset = write(tmp_path / "dem.tif", height(cells).astype("float32"), left=LEFT - 100, top=TOP + 100)
    found = composite(TerrainSource(), [item("dem", {"data": asset})], grid(resolution))
    slope = np.degrees(np.arctan(np.hypot(0.002 * from_floor(grid(10).x), np.full((SIDE, 1), 0.1))))
    assert_allclose(found["elevation"], blocks(height(grid(10)), resolution).mean(-1), atol=1e-3)
    assert_allclose(found["slope"], blocks(slope, resolution).mean(-1), atol=1e-3)


def test_land_cover_is_the_commonest_class_of_a_pixel_that_is_half_known(tmp_path):
    codes = [
        [10, 10, 50, 10, 95, 40, 0, 0, 0, 0, 0, 0],
        [10, 80, 50, 10, 95, 40, 0, 40, 40, 0, 0, 40],
        [10, 40, 50, 50, 50, 40, 40, 40, 40, 40, 40, 40],
    ]
    asset = write(tmp_path / "map.tif", np.array(codes, "uint8"), overviews=(3,))
    source = LandcoverSource(collection="esa-worldcover")
    found = composite(source, [item("map", {"map": asset})], PixelGrid.from_corner(EPSG, LEFT, TOP, (1, 4), 30))
    # In the second pixel, trees and mangroves together outnumber crops.
    assert_array_equal(found["landcover"], [[1, 1, 4, np.nan]])


def assorted_sources(folder, epsg):
    """Each sensor with an item whose files lie askew to the grid, and whose footprint ends within it."""
    x, y = transformer(EPSG, epsg).transform(LEFT, TOP)
    place = {"epsg": epsg, "left": x // 10 * 10 - 110, "top": y // 10 * 10 + 130}
    field = texture(2, 100)
    optical = optical_item(folder, 500 + 3000 * field, np.where(texture(3, 50) > 0.8, 9, 4), overviews=(2, 4), **place)
    west, north = transformer(EPSG, 4326).transform(LEFT, TOP)
    optical["geometry"] = shapely.geometry.mapping(shapely.box(west - 0.01, north - 0.02, west + 0.006, north + 0.01))
    heights = write(folder / "dem.tif", (99 * field).astype("float32"), 30, **place)
    codes = write(folder / "map.tif", (10 + 80 * field).astype("uint8") // 10 * 10, **place)
    return [
        (OpticalSource(cloud_buffer=25), optical),
        (RadarSource(), radar_item(folder, 0.01 + field[:99, :99], overviews=(2, 4), **place)),
        (TerrainSource(), item("dem", {"data": heights})),
        (LandcoverSource(collection="esa-worldcover"), item("map", {"map": codes})),
    ]


@RESOLUTIONS
@pytest.mark.parametrize("epsg", [EPSG, 32630])
def test_values_do_not_depend_on_the_window_or_on_its_parts(tmp_path, resolution, epsg, monkeypatch):
    whole = grid(resolution)
    window = PixelGrid(EPSG, whole.x[5:10], whole.y[1:8], resolution)
    for source, feature in assorted_sources(tmp_path, epsg):
        expected = composite(source, [feature], whole)
        in_window = composite(source, [feature], window)
        with monkeypatch.context() as patch:
            patch.setattr(parts, "_SMALLEST_SIDE", 54)
            patch.setattr(parts, "_SCENES_OF_A_WHOLE_WINDOW", 0)
            in_parts = composite(source, [feature], whole)
        for name, values in expected.items():
            assert np.isfinite(values).mean() > 0.2
            assert_array_equal(in_window[name], values[1:8, 5:10])
            assert_array_equal(in_parts[name], values)


@RESOLUTIONS
@pytest.mark.parametrize("source", [OpticalSource(assets=dict.fromkeys(OPTICAL[1:])), RadarSource()], ids=["s2", "s1"])
def test_overviews_save_most_of_the_bytes(tmp_path, source, resolution):
    side = 1024
    if source.kind == "s2":
        feature = optical_item(tmp_path, np.full((side, side), 500), overviews=(2, 4, 8))
    else:
        feature = radar_item(tmp_path, np.full((side, side), 0.1), overviews=(2, 4, 8))
    sent = []

    def respond(request):
        reply = file_reply(tmp_path / request.path.rpartition("/")[2], request)
        if request.method == "GET" and "scl" not in request.path:
            sent.append(len(reply.body))
        return reply

    def bytes_sent(pixels):
        sent.clear()
        composite(source, [feature | {"assets": assets}], pixels)
        return sum(sent)

    with serve(respond) as server:
        assets = {key: {"href": f"{server.url}/{key}{asset['href']}"} for key, asset in feature["assets"].items()}
        assert bytes_sent(grid(resolution, side)) < 0.35 * bytes_sent(grid(10, side))
