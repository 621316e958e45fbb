"""A user's own sensor and encoder, no encoder, 30 m pixels, and the stores as datasets. All data is synthetic."""

import json
import re
import shutil
import warnings
from pathlib import Path

import dask.array
import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import shapely
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.transform import Affine
from scipy.ndimage import distance_transform_edt, gaussian_filter

from prestomap import pipeline
from prestomap.models import Encoder, NoEncoder, Predictor, fit_head, series_from_arrays, series_from_xarray
from prestomap.models.series import CHANNELS
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.pipeline.storage import datasets
from prestomap.stac.coarse import read_mean
from prestomap.stac.months import Month
from prestomap.stac.sensor import Sensor, Variable
from prestomap.stac.settings import Source
from tests.support import scenes
from tests.support.jobs import COLLECTIONS, class_names, read

pytestmark = pytest.mark.usefixtures("ray_when_slow")

# On the 30 m grid too, and askew to the tiles.
LEFT, TOP = 501_000, 5_406_600
SHAPE = (36, 48)
X = LEFT + 5 + 10 * np.arange(SHAPE[1])
Y = TOP - 5 - 10 * np.arange(SHAPE[0])
TO_DEGREES = pyproj.Transformer.from_crs(32631, 4326, always_xy=True)
LON, LAT = TO_DEGREES.transform(*np.meshgrid(X, Y))
# At a zone's middle, UTM's lengths are 0.9996 of the true ones.
HECTARES = 0.01 * LON.size / 0.9996**2

# Each square of 30 m draws its class, so that nothing but its temperature can tell it.
LEVEL = np.random.default_rng(0).integers(3, size=(12, 16)).repeat(3, 0).repeat(3, 1)
TRUTH = np.array(["cool", "mild", "warm"])[LEVEL]
KELVIN = np.stack([280 + 10 * LEVEL, 284 + 10 * LEVEL]) + np.random.default_rng(1).uniform(-0.5, 0.5, (2, *SHAPE))
IS_CLOUD = np.zeros(SHAPE, bool)
IS_CLOUD[14:18, 20:26] = True
CLOUD_BUFFER = 50
# Cells of about 150 m, each with its own temperature.
CELL_LATITUDES = 48.8175 - 0.0015 * np.arange(10)
CELL_LONGITUDES = 3.01 + 0.002 * np.arange(8)
CELL_KELVIN = 260 + 0.5 * np.arange(80).reshape(10, 8)


class HeatSensor(Sensor):
    name = "heat"
    title = "land surface temperature"
    credit = "Temperatures are synthetic, by the Institute of Made-up Data."
    variables = (Variable("lst", "uint16", scale=0.01, attributes={"units": "K"}),)

    def composite(self, request):
        hottest = np.full(request.grid.shape, np.nan, np.float32)
        for scene in request.scenes:
            hottest = np.fmax(hottest, read_mean(scene.assets["lst"], request.grid, request.network))
        return {"lst": hottest}


class HeatSource(Source):
    sensor = HeatSensor()


class WithHeat(pipeline.Sources):
    heat: HeatSource


class HeatEncoder(Encoder):
    """The mean temperature and its rise."""

    width = 2

    def fingerprint(self):
        return "heat 1"

    def embed(self, series):
        kelvin = series.extra["lst"]
        return np.column_stack([kelvin.mean(1) - 273, kelvin[:, -1] - kelvin[:, 0]])


def write_heat(folder, kelvin, outline, **place):
    items = []
    for month, values in zip(("2023-05", "2023-06"), kelvin, strict=True):
        asset = scenes.write_raster(folder / f"{month}.tif", np.float32(values), **place)
        items.append(scenes.item(month, {"lst": asset}, f"{month}-15T10:00:00Z", outline))
    return {"catalog": scenes.write_catalog(folder, items), "collection": "heat"}


class Site:
    """One pass a month. May's has a cloud in a known place, and June's is classed as clear."""

    def __init__(self, folder):
        self.folder = folder
        self.land = Landscape(SHAPE, left=LEFT, top=TOP)
        location = catalog.write_catalog(folder / "catalog", self.land, Month(2023, 5).onwards(2), 1, 1)
        may, _ = classes = sorted(folder.glob("catalog/sentinel-2-l2a/*/SCL.tif"))
        for path in classes:
            is_cloud = IS_CLOUD[::2, ::2] & (path == may)
            scenes.write_raster(path, np.where(is_cloud, 9, 4).astype("uint8"), left=LEFT, top=TOP, size=20)
        days = pd.date_range("2023-05-01", "2023-06-30")
        air = CELL_KELVIN + 3 * (days.month == 6)[:, None, None]
        weather = scenes.write_weather(
            folder / "weather.zarr", days, CELL_LATITUDES, CELL_LONGITUDES, t2m=(air, "K"), tp=(2, "mm")
        )
        self._sources = {kind: {"catalog": str(location), "collection": name} for kind, name in COLLECTIONS.items()} | {
            "weather": {"zarr": weather},
            "heat": write_heat(folder / "heat", KELVIN, catalog.footprint(self.land), left=LEFT, top=TOP),
        }
        self._sources["s2"]["cloud_buffer"] = CLOUD_BUFFER
        catalog.write_region(folder / "region.geojson", self.land)
        centres = pd.DataFrame({"lon": LON[1::3, 1::3].flat, "lat": LAT[1::3, 1::3].flat})
        self.squares = centres.assign(warmth=TRUTH[1::3, 1::3].ravel())
        self.squares.sample(60, random_state=0).to_csv(folder / "labels.csv", index=False)

    def sources(self, *kinds):
        chosen = dict.fromkeys(COLLECTIONS) | {kind: self._sources[kind] for kind in kinds}
        return WithHeat(**chosen) if "heat" in kinds else chosen

    def map(self, **keys):
        labels = str(self.folder / "labels.csv")
        return {"task": "classification", "labels": labels, "column": "warmth", "head": "linear"} | keys

    def job(self, folder, sources, **keys):
        common = {
            "region": {"file": str(self.folder / "region.geojson")},
            "period": {"start": "2023-05", "months": 2},
            "model": {"weights": "not-there.safetensors"},
            "grid": {"tile": 32},
            "output": "out",
        }
        return pipeline.Job(sources=self.sources(*sources), **common | keys).at(folder)


def output_of(job):
    return Path(job.locate(job.output))


def block_means(values):
    """(..., y, x) at 10 m to 30 m. A square is NaN if any of its pixels is."""
    values = np.asarray(values)
    return values.reshape(*values.shape[:-2], 12, 3, 16, 3).mean((-3, -1))


def exported_items(export):
    links = json.loads(Path(export.collection).read_text())["links"]
    return {Path(link["href"]).parent.name for link in links if link["rel"] == "item"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def own_run(site, tmp_path_factory):
    """The job with the made-up sensor and encoder, its result, and Python's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        job = site.job(
            tmp_path_factory.mktemp("own"),
            ["s2", "s1", "weather", "dem", "heat"],
            model={"encoder": HeatEncoder()},
            maps={"warmth": site.map(features="embedding")},
            embeddings=True,
        )
        result = pipeline.run(job)
    return job, result, [str(warning.message) for warning in caught if warning.category is UserWarning]


@pytest.fixture(scope="module")
def own(own_run):
    return own_run[0]


# A sensor and an encoder of the user's own.


def test_a_made_up_sensor_and_encoder_reach_a_map_without_a_warning(own_run):
    job, result, python_warnings = own_run
    assert (class_names(pipeline.open_maps(job).warmth) == TRUTH).mean() > 0.99
    # The site is too small for blocked cross-validation.
    assert [warning for warning in result.warnings if "has no accuracy" not in warning] == []
    assert python_warnings == []


def test_a_made_up_variable_is_in_the_cube_in_its_own_units(own):
    lst = pipeline.open_cube(own).lst
    assert lst.attrs["units"] == "K"
    assert_allclose(lst, KELVIN, atol=0.0051)


def test_the_report_credits_a_made_up_sensor_and_names_the_encoder(own):
    report = (output_of(own) / "report.html").read_text()
    assert "Land surface temperature" in report
    assert HeatSensor.credit in report
    assert "HeatEncoder" in report


def test_the_saved_job_lists_a_made_up_source(own):
    saved = json.loads((output_of(own) / "plan/plan.json").read_text())["job"]
    assert saved["sources"]["heat"]["collection"] == "heat"


def test_status_notices_a_new_version_of_a_made_up_sensor_or_encoder(own, monkeypatch):
    assert pipeline.status(own).complete
    assert pipeline.status(output_of(own)).complete
    monkeypatch.setattr(HeatEncoder, "fingerprint", lambda self: "heat 2")
    assert "the encoder changed" in pipeline.status(own).stale
    monkeypatch.setattr(HeatSensor, "version", 2)
    assert " heat 2023-05" in pipeline.status(own).stale


def test_a_map_of_a_made_up_encoder_is_exported_with_its_head_alone(own, tmp_path):
    export = pipeline.export(own, tmp_path, layers=["warmth"])
    assert {name for name in exported_items(export) if not name.startswith("utm")} == {"model-warmth"}
    [path] = export.files
    with rasterio.open(path) as file:
        codes = [code for [code] in file.sample(zip(*map(np.ravel, np.meshgrid(X, Y)), strict=True))]
    assert_array_equal(np.reshape(codes, SHAPE), pipeline.open_maps(own).warmth)


def test_a_head_does_without_a_month_of_a_made_up_variable_that_the_map_lacks():
    """The warm labels are told by their second month, and less clearly by their first."""
    is_warm = np.arange(200) % 2
    kelvin = 280 + np.outer(is_warm, [2, 20]) + np.random.default_rng(0).normal(0, 0.2, (200, 2))

    def series(lst):
        return series_from_arrays({"VV": np.full((200, 2), -10)}, (5, 6), (48, 3), extra={"lst": lst})

    mapped = series(kelvin * [1, np.nan])
    head = fit_head(NoEncoder(), series(kelvin), is_warm, "classification", head="linear", like=mapped, assess=False)
    assert_array_equal(Predictor(NoEncoder(), head).predict(mapped), is_warm)


def test_a_source_under_another_name_than_its_sensors_is_refused():
    class Twice(pipeline.Sources):
        heat: HeatSource
        night: HeatSource

    with pytest.raises(ValueError, match="`night` holds the sensor `heat`"):
        Twice(heat={}, night={})


def test_two_sensors_cannot_share_a_variable():
    class RedSensor(HeatSensor):
        name = "red"
        variables = (Variable("B04", "uint16"),)

    class RedSource(Source):
        sensor = RedSensor()

    class WithRed(pipeline.Sources):
        red: RedSource

    with pytest.raises(ValueError, match="`s2` and `red` both have the variable `B04`"):
        WithRed(red={})
    assert "red" in WithRed(s2=None, red={}).active()


# No encoder, at 30 m.


@pytest.fixture(scope="module")
def coarse(site, tmp_path_factory):
    """Its weights do not exist."""
    maps = {"warmth": site.map(features="series"), "soft": site.map(features="series", smooth=45)}
    job = site.job(tmp_path_factory.mktemp("coarse"), ["heat"], maps=maps, grid={"tile": 16, "resolution": 30})
    pipeline.run(job)
    return job


def test_the_series_alone_make_a_map_and_no_encoder_is_loaded(site, coarse):
    assert_array_equal(class_names(pipeline.open_maps(coarse).warmth), TRUTH[::3, ::3])
    with pytest.raises(pipeline.PrestomapError, match=r"not-there\.safetensors"):
        pipeline.run(coarse.model_copy(update={"embeddings": True}))


def test_a_head_without_an_encoder_serves_another_job(site, coarse, tmp_path):
    head = output_of(coarse) / "heads/2023-05_2023-06/warmth.safetensors"
    job = site.job(tmp_path, ["heat"], maps={"warmth": {"fitted": str(head)}}, grid={"resolution": 30, "tile": 32})
    pipeline.map(job)
    assert_array_equal(class_names(pipeline.open_maps(job).warmth), TRUTH[::3, ::3])


@pytest.fixture(scope="module")
def coarse_export(coarse):
    return pipeline.export(coarse, layers=["warmth"])


def test_a_map_without_an_encoder_is_exported_without_one(coarse_export):
    assert {name for name in exported_items(coarse_export) if not name.startswith("utm")} == {"model-warmth"}


def test_a_30_m_map_is_in_its_place_in_the_store_and_in_its_export(site, coarse, coarse_export):
    maps = pipeline.open_maps(coarse)
    assert maps.rio.transform() == Affine(30, 0, LEFT, 0, -30, TOP)
    stored = read(output_of(coarse) / "maps.zarr").warmth
    assert stored.rio.resolution() == (30, -30)
    assert_array_equal(class_names(stored.sel(x=X[1::3], y=Y[1::3])), TRUTH[::3, ::3])
    [path] = coarse_export.files
    with rasterio.open(path) as file:
        assert file.res == (30, 30)
        window = file.window(LEFT, TOP - 360, LEFT + 480, TOP)
        assert_array_equal(file.read(1, window=window), maps.warmth)


def test_a_30_m_map_has_true_hectares_in_the_report_and_in_assess(site, coarse, tmp_path):
    expected = {name: HECTARES * (name == TRUTH).mean() for name in ("cool", "mild", "warm")}
    report = (output_of(coarse) / "report.html").read_text()
    assert float(re.search(r"<b>([\d.]+) ha</b>in the region", report)[1]) == pytest.approx(HECTARES, abs=0.05)

    by_zone = pipeline.assess(coarse, "warmth", zones=site.folder / "region.geojson", out=tmp_path / "zones.csv")
    [zone] = by_zone["zones"].values()
    assert {name: size["hectares"] for name, size in zone["classes"].items()} == pytest.approx(expected, rel=2e-4)

    site.squares.to_csv(tmp_path / "all.csv", index=False)
    estimates = pipeline.assess(coarse, "warmth", reference=tmp_path / "all.csv", design="stratified")
    areas = {name: area["estimate"] for name, area in estimates["area_ha"].items()}
    assert areas == pytest.approx(expected, rel=2e-4)


def test_smoothing_is_in_metres_on_a_30_m_grid(coarse):
    maps = pipeline.open_maps(coarse)
    blurred = gaussian_filter(maps.warmth_probability.values, 45 / 30, mode="constant", axes=(1, 2))
    assert_allclose(maps.soft_probability, blurred / blurred.sum(0), atol=0.005)


def test_the_resolution_of_an_output_cannot_change(site, coarse, tmp_path):
    shutil.copytree(output_of(coarse), tmp_path / "out", symlinks=True)
    with pytest.raises(pipeline.JobError, match=r"holds pixels of 30 m, and `grid\.resolution` is 10"):
        pipeline.cube(site.job(tmp_path, ["heat"], grid={"tile": 16}))


@pytest.fixture(scope="module")
def both_cubes(site, own, tmp_path_factory):
    """At 10 m and at 30 m. Each is in several tiles."""
    job = site.job(tmp_path_factory.mktemp("cube"), ["s2", "s1", "dem"], grid={"tile": 16, "resolution": 30})
    pipeline.cube(job)
    return pipeline.open_cube(own).load(), pipeline.open_cube(job).load()


@pytest.mark.parametrize(("name", "tolerance"), [("B04", 1e-4), ("B11", 1e-4), ("elevation", 1e-3), ("slope", 1e-3)])
def test_a_30_m_cube_holds_the_means_of_the_10_m_cube(both_cubes, name, tolerance):
    fine, coarse = both_cubes
    assert fine[name].std() > 100 * tolerance
    assert_allclose(coarse[name], block_means(fine[name]), atol=1.01 * tolerance, rtol=0)


def test_radar_at_30_m_is_the_mean_of_the_power(both_cubes):
    fine, coarse = both_cubes
    # The cube rounds each to 0.01 dB.
    assert_allclose(coarse.VV, 10 * np.log10(block_means(10 ** (fine.VV / 10))), atol=0.011, rtol=0)


def test_terrain_and_a_buffered_cloud_are_in_their_places_at_30_m(site, both_cubes):
    _, coarse = both_cubes
    assert abs(coarse.elevation - block_means(site.land.elevation)).mean() < 0.1 * site.land.elevation.std()
    is_near_cloud = distance_transform_edt(~IS_CLOUD, sampling=10) <= CLOUD_BUFFER
    is_far_from_cloud = distance_transform_edt(~IS_CLOUD, sampling=10) > CLOUD_BUFFER + 20
    may, june = coarse.B04.isnull().values
    assert may[block_means(is_near_cloud) > 0.5].all()
    assert not may[block_means(is_far_from_cloud) == 1].any()
    assert not june.any()


# The stores as datasets.


@pytest.fixture(autouse=True)
def _chunks_of_one_tile(monkeypatch):
    monkeypatch.setattr(datasets, "_SMALLEST_CHUNK", 1)


@pytest.fixture(params=["cube", "maps"])
def store(request):
    return request.param


def opened(job, store, **options):
    return getattr(pipeline, f"open_{store}")(job, **options)


def test_a_dataset_is_lazy_georeferenced_and_cut_to_the_region(own, store):
    dataset = opened(own, store)
    assert_array_equal(dataset.x, X)
    assert_array_equal(dataset.y, Y)
    for name, array in dataset.data_vars.items():
        assert isinstance(array.data, dask.array.Array), name
        assert array.data.numblocks[-2:] == (2, 2), name
        assert array.rio.crs.to_epsg() == 32631, name
        assert array.rio.transform() == Affine(10, 0, LEFT, 0, -10, TOP), name


def test_a_dataset_has_what_plain_xarray_reads_from_the_store(own, store):
    dataset = opened(own, store)
    plain = read(output_of(own) / f"{store}.zarr").sel(x=X, y=Y)
    names = set(plain.data_vars) - {"spatial_ref", "embedding", "embedding_scale"}
    assert names >= ({"B04", "VH", "s2_count", "slope"} if store == "cube" else {"warmth", "warmth_probability"})
    for name in names:
        assert dataset[name].dims == plain[name].dims
        assert_allclose(dataset[name], plain[name], rtol=1e-6, err_msg=name)
        for dim in plain[name].dims:
            assert_array_equal(dataset[dim], plain[dim])


def test_each_pixel_has_the_weather_of_its_own_cell(own):
    rows = abs(LAT[..., None] - CELL_LATITUDES).argmin(-1)
    columns = abs(LON[..., None] - CELL_LONGITUDES).argmin(-1)
    may = CELL_KELVIN[rows, columns]
    assert len(np.unique(may)) >= 9
    cube = pipeline.open_cube(own)
    assert_allclose(cube.temperature_2m, [may, may + 3], atol=1e-3)
    assert_allclose(cube.total_precipitation, 0.002, rtol=1e-4)


def test_embeddings_are_scaled_back_to_what_the_encoder_gave(own):
    maps = pipeline.open_maps(own)
    expected = np.stack([KELVIN.mean(0) - 273, KELVIN[1] - KELVIN[0]])
    assert "embedding_scale" not in maps
    # A pixel's largest number is stored as 127.
    assert (abs(maps.embedding - expected) <= expected.max(0) / 254 + 0.011).all()


@pytest.mark.parametrize(
    "key",
    [
        np.s_[:, 1::5, 2::7],
        np.s_[::-1, ::-3, 40:3:-2],
        np.s_[1, 20, :],
        np.s_[-1, 3, 30],
        np.s_[[1, 0, 1], [30, 2, 2, 19], [47, 0, 15]],
        np.s_[:, 5:5, :],
        np.s_[1:, 7, np.arange(48) % 5 == 0],
    ],
    ids=["strided", "backwards", "a row", "a pixel", "lists", "nothing", "a mask"],
)
def test_any_indexing_reads_the_same_as_from_memory(own, key):
    cube = pipeline.open_cube(own)
    maps = pipeline.open_maps(own)
    for array in (cube.lst, cube.temperature_2m, maps.warmth_probability, maps.embedding):
        xr.testing.assert_equal(array[key].compute(), array.compute()[key])
    xr.testing.assert_equal(cube.slope[key[1:]].compute(), cube.slope.compute()[key[1:]])


def test_points_can_be_picked_from_the_cube(own):
    rows, columns = np.array([[35, 0, 17, 18], [1, 47, 16, 15]])
    picked = pipeline.open_cube(own).lst.sel(x=xr.Variable("point", X[columns]), y=xr.Variable("point", Y[rows]))
    assert_allclose(picked, KELVIN[:, rows, columns], atol=0.0051)


def test_the_opened_cube_gives_series_for_a_model(own):
    series = series_from_xarray(pipeline.open_cube(own))
    plain = read(output_of(own) / "cube.zarr").sel(x=X, y=Y)
    assert_allclose(series.latlon, np.column_stack([LAT.flat, LON.flat]), atol=1e-5)
    assert series.months[0].tolist() == [4, 5]
    for name in ("B04", "VV"):
        assert_allclose(series.values[..., CHANNELS.index(name)], plain[name].values.reshape(2, -1).T, rtol=1e-6)
    assert np.isfinite(series.values[..., CHANNELS.index("temperature_2m")]).all()


@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")
@pytest.mark.parametrize(("store", "kind"), [("cube", "netcdf"), ("cube", "zarr"), ("maps", "zarr")])
def test_a_dataset_can_be_saved_as_it_is(own, store, kind, tmp_path):
    dataset = opened(own, store)
    getattr(dataset, f"to_{kind}")(tmp_path / "saved")
    with xr.open_dataset(tmp_path / "saved", engine="zarr" if kind == "zarr" else None, decode_coords="all") as saved:
        xr.testing.assert_equal(saved, dataset)
        assert saved.rio.crs.to_epsg() == 32631


@pytest.mark.parametrize(("store", "name"), [("cube", "B04"), ("cube", "temperature_2m"), ("maps", "warmth")])
def test_a_layer_can_be_saved_as_a_geotiff(own, store, name, tmp_path):
    array = opened(own, store)[name]
    array.rio.to_raster(tmp_path / "saved.tif")
    with rasterio.open(tmp_path / "saved.tif") as file:
        assert (file.crs.to_epsg(), file.transform) == (32631, Affine(10, 0, LEFT, 0, -10, TOP))
        assert_array_equal(file.read().squeeze(), array)


@pytest.fixture(scope="module")
def two_zones(tmp_path_factory):
    """It is 280 K west of 6 degrees east, and 300 K beyond."""
    folder = tmp_path_factory.mktemp("zones")
    place = {"epsg": 4326, "left": 5.99, "top": 48.01, "size": 0.0001}
    kelvin = np.broadcast_to(np.repeat([280, 300], 100), (2, 200, 200))
    heat = write_heat(folder / "heat", kelvin, shapely.box(5.99, 47.99, 6.01, 48.01), **place)
    job = pipeline.Job(
        region={"bbox": [5.998, 48, 6.002, 48.001]},
        period={"start": "2023-05", "months": 2},
        sources=WithHeat(**dict.fromkeys(COLLECTIONS), heat=heat),
        model={"encoder": HeatEncoder()},
        embeddings=True,
        grid={"tile": 64},
        output=str(folder / "out"),
    )
    pipeline.map(job)
    return job


@pytest.mark.parametrize(("zone", "epsg", "kelvin"), [("utm31n", 32631, 280), (32632, 32632, 300)])
def test_a_zone_is_chosen_by_its_name_or_code(two_zones, zone, epsg, kelvin):
    cube = pipeline.open_cube(two_zones, zone=zone)
    maps = pipeline.open_maps(two_zones, zone=zone)
    assert cube.rio.crs.to_epsg() == maps.rio.crs.to_epsg() == epsg
    assert np.nanmedian(cube.lst) == pytest.approx(kelvin)
    assert np.nanmedian(maps.embedding[0]) == pytest.approx(kelvin - 273)
    # Each half is 149 by 111 m.
    assert int(cube.lst[0].count()) == pytest.approx(166, abs=8)


@pytest.mark.parametrize("zone", [None, "utm33n"])
def test_without_one_of_the_regions_zones_the_error_lists_them(two_zones, store, zone):
    with pytest.raises(pipeline.JobError, match=r"Choose with `zone=`.*utm31n, utm32n"):
        opened(two_zones, store, zone=zone)
