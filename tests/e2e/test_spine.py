"""Whole jobs on the synthetic farm."""

import json
import shutil

import numpy as np
import pytest
import shapely
import xarray as xr
from rasterio.transform import Affine

from prestomap import pipeline
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import NAMES
from tests.support.jobs import class_names, cli, read

pytestmark = pytest.mark.usefixtures("ray_cluster")

EXACT = {"embeddings": True, "inference": {"precision": "float32"}}


@pytest.fixture(scope="module")
def done(farm, tmp_path_factory):
    job = farm.job(tmp_path_factory.mktemp("done"), **EXACT, compute={"workers": 1})
    pipeline.run(job)
    return job.parent


@pytest.fixture
def copy(done, tmp_path):
    """A finished job's output, moved to a new folder."""
    shutil.copytree(done / "out", tmp_path / "out")
    return tmp_path


def test_the_maps_resemble_the_truth(farm, done):
    maps = farm.read(done / "out/maps.zarr")
    assert (class_names(maps.cover) == np.array(NAMES)[farm.land.cover]).mean() > 0.75
    assert ((maps.biomass - farm.land.biomass) ** 2).mean() < 0.4 * farm.land.biomass.var()
    np.testing.assert_allclose(maps.cover_probability.sum("cover_class"), 1, atol=1e-3)


@pytest.mark.slow
def test_tile_size_and_worker_count_change_nothing(farm, done, tmp_path):
    pipeline.run(farm.job(tmp_path, **EXACT, grid={"tile": 48}, compute={"workers": 2}))
    xr.testing.assert_equal(*(farm.read(folder / "out/cube.zarr") for folder in (done, tmp_path)))
    one, other = (farm.read(folder / "out/maps.zarr") for folder in (done, tmp_path))
    assert (one.cover == other.cover).all()
    np.testing.assert_allclose(one.biomass, other.biomass, atol=2e-3)
    np.testing.assert_allclose(one.cover_probability, other.cover_probability, atol=2e-3)
    np.testing.assert_allclose(one.embedding, other.embedding, atol=1)


@pytest.mark.parametrize(("store", "name"), [("cube", "B04"), ("cube", "elevation"), ("maps", "cover")])
def test_a_plain_open_finds_the_crs_and_nan_outside_the_region(farm, done, store, name):
    tree = xr.open_datatree(done / f"out/{store}.zarr", engine="zarr")
    array = tree["utm31n/0"][name]
    assert tree.attrs["prestomap:format_version"] == 2
    assert tree.attrs["complete"]
    assert array.rio.crs.to_epsg() == 32631
    assert array.rio.transform() == Affine(10, 0, 499_840, 0, -10, 5_404_160)
    assert array.attrs["spatial:transform"] == [10, 0, 499_840, 0, -10, 5_404_160]
    assert array.count() == farm.read(done / f"out/{store}.zarr")[name].count() > 0.5 * farm.land.cover.size


def test_a_moved_output_needs_no_work(farm, copy):
    stages = json.loads(cli("run", farm.job(copy, **EXACT), "--json").stdout)["stages"]
    assert stages["cube"]["made"] == stages["map"]["made"] == 0
    assert not stages["fit"]["cover"]["refitted"]


def test_a_tile_without_its_record_is_the_only_one_redone(farm, done, copy):
    next(copy.glob("out/records/maps-*/utm31n/0/x781*.json")).unlink()
    (copy / "out/maps.zarr/utm31n/0/cover/c/0/0").unlink()
    stages = pipeline.run(farm.job(copy, **EXACT)).stages
    assert (stages["cube"]["made"], stages["map"]["made"]) == (0, 1)
    xr.testing.assert_equal(read(copy / "out/maps.zarr").cover, read(done / "out/maps.zarr").cover)


@pytest.mark.slow
def test_changed_classes_redo_that_map_alone(farm, copy):
    merged = farm.map(classes={"wheat": "cereal", "barley": "cereal", "water": None})
    untouched = copy / "out/maps.zarr/utm31n/0/biomass/c/0/0"
    written = untouched.stat().st_mtime_ns
    stages = pipeline.run(farm.job(copy, **EXACT, maps={"cover": merged, "biomass": farm.map("biomass")})).stages
    assert [stages["fit"][name]["refitted"] for name in ("cover", "biomass")] == [True, False]
    assert stages["cube"]["made"] == 0
    assert untouched.stat().st_mtime_ns == written
    found = set(class_names(farm.read(copy / "out/maps.zarr").cover).flat)
    assert "cereal" in found
    assert not found & {"wheat", "barley", "water"}


def test_the_cube_grows_in_time_both_ways_and_keeps_its_months(farm, done, copy):
    only = {"sources": farm.sources("s2", "weather")}
    made = pipeline.cube(farm.job(copy, **only, period={"start": "2023-04", "months": 5})).stages["cube"]["made"]
    assert made == 2 * (2 + 1)
    for group in ("utm31n/0", "utm31n/weather"):
        before, after = (read(folder / "out/cube.zarr", group) for folder in (done, copy))
        assert (after.time.values == np.arange("2023-04", "2023-09", dtype="datetime64[M]")).all()
        xr.testing.assert_equal(after.sel(time=before.time), before)
    assert after.temperature_2m.notnull().all()


def test_a_region_can_grow_but_not_shrink(farm, done, tmp_path):
    _west, south, east, north = catalog.footprint(farm.land).bounds
    corner = catalog.footprint(farm.land).intersection(shapely.box(east - 0.001, south, east, north))
    (tmp_path / "corner.geojson").write_text(shapely.to_geojson(corner))
    small, only = {"region": {"file": "corner.geojson"}}, {"sources": farm.sources("dem")}
    pipeline.cube(farm.job(tmp_path, **only, **small))
    pipeline.cube(farm.job(tmp_path, **only))
    xr.testing.assert_equal(*(read(folder / "out/cube.zarr").elevation for folder in (done, tmp_path)))
    with pytest.raises(pipeline.JobError, match="A region can only grow"):
        pipeline.cube(farm.job(tmp_path, **only, **small))


def test_a_pixel_that_no_satellite_saw_gets_no_class(farm, tmp_path):
    month = {"start": "2023-06", "months": 1}
    sources = farm.sources("s2", "dem")
    sources["s2"]["exclude"] = ["S2_20230605", "S2_20230615"]
    pipeline.run(farm.job(tmp_path, period=month, sources=sources, maps={"cover": farm.map()}))
    clear = farm.read(tmp_path / "out/cube.zarr").s2_count[0] > 0
    assert 0 < clear.mean() < 1
    assert (farm.read(tmp_path / "out/maps.zarr").cover.notnull() == clear).all()
