"""What is current, what is lost, and what is kept. The scenes are synthetic."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
import xarray as xr

from prestomap import pipeline
from prestomap.models.heads.head import Head
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.pipeline.runtime import run as runs
from tests.support import scenes
from tests.support.inline import killed_at
from tests.support.jobs import Farm, cli, read
from tests.support.servers import serve_folder

pytestmark = pytest.mark.usefixtures("no_ray")

LAND = Landscape((32, 48), left=499_840, top=5_404_160)


def job_of(farm, **changes):
    """All its paths are relative, so that it can be copied with its scenes and its output."""
    sources = {"s1": None, "weather": None, "dem": None}
    sources["s2"] = {"catalog": "catalog/catalog.json", "collection": "sentinel-2-l2a"} | changes.pop("s2", {})
    keys = {
        "region": {"file": "region.geojson"},
        "period": {"start": "2023-06", "months": 2},
        "sources": sources,
        "model": {"weights": "untrained.safetensors"},
        "maps": {"cover": farm.map(labels="points.csv")},
        "grid": {"tile": 16},
    }
    return farm.job(farm.folder, **keys | changes)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    farm = Farm.write(tmp_path_factory.mktemp("finished"), LAND, labels=90)
    pipeline.run(job_of(farm))
    return farm


@pytest.fixture
def farm(finished, tmp_path):
    return Farm(shutil.copytree(finished.folder, tmp_path / "farm"), LAND)


def cube_of(farm):
    return farm.read(farm.folder / "out/cube.zarr")


def maps_of(farm):
    return read(farm.folder / "out/maps.zarr")


def withdraw(farm, text):
    path = farm.folder / "catalog/sentinel-2-l2a/collection.json"
    collection = json.loads(path.read_text())
    links = [link for link in collection["links"] if text not in link["href"]]
    path.write_text(json.dumps(collection | {"links": links}))


def delete_files(farm, text):
    for scene in farm.folder.glob(f"catalog/*/S2_{text}*/"):
        shutil.rmtree(scene)


def delete_with_items(farm, text):
    delete_files(farm, text)
    for item in farm.folder.glob(f"catalog/*/S2_{text}*.json"):
        item.unlink()


def drop_a_label(farm):
    pd.read_csv(farm.folder / "points.csv")[1:].to_csv(farm.folder / "points.csv", index=False)


def test_a_job_that_is_moved_with_its_scenes_is_current(farm):
    assert cli("status", job_of(farm)).exit_code == 0


def test_stale_maps_are_refused_with_the_reason_unless_asked_for_as_stored(farm, finished):
    drop_a_label(farm)
    job = job_of(farm)
    for command, code in (("status", 1), ("export", 2), ("assess", 2)):
        result = cli(command, job)
        assert (result.exit_code, "the labels" in result.output) == (code, True)

    pipeline.fit(job)
    assert "its model" in pipeline.status(farm.folder / "out").stale
    exported = pipeline.export(job, layers=["cover"], as_stored=True)
    with rasterio.open(exported.files[0]) as file:
        np.testing.assert_array_equal(file.read(1), maps_of(finished).cover)
    [earlier_head] = finished.folder.glob("out/heads/*/cover.safetensors")
    [exported_head] = farm.folder.glob("out/export/*/model-cover/head.safetensors")
    assert exported_head.read_bytes() == earlier_head.read_bytes()


def test_a_mended_scene_makes_its_month_stale_and_is_read_again(farm):
    for path in farm.folder.glob("catalog/*/S2_202307*/B04.tif"):
        with rasterio.open(path, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as scene:
            scene.write(np.full_like(scene.read(), 3000))
        os.utime(path, (1e9, 1e9))
    assert "s2 2023-07: its scenes or their files changed" in pipeline.status(job_of(farm)).stale
    assert pipeline.run(job_of(farm)).stages["cube"]["made"] == 6
    assert np.nanmin(cube_of(farm).B04[1]) == np.nanmax(cube_of(farm).B04[1]) == pytest.approx(0.2)


def test_redo_does_current_work_again_and_is_finished_by_the_next_run(farm):
    job = job_of(farm)
    with killed_at(lambda operation, url: "B04" in url):
        pipeline.run(job, redo="cube", month="2023/07")
    stages = pipeline.run(job).stages
    assert (stages["cube"]["made"], stages["fit"]["cover"]["refitted"], stages["map"]["made"]) == (6, True, 6)
    stages = json.loads(cli("run", job, "--redo", "map", "--json").stdout)["stages"]
    assert (stages["cube"]["made"], stages["fit"]["cover"]["refitted"], stages["map"]["made"]) == (0, False, 6)
    assert pipeline.status(job).complete


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--redo", "pretrain"], "plan, cube, fit, map, report"),
        (["--month", "2023-07"], "goes with --redo cube"),
        (["--redo", "cube", "--month", "2023-09"], "2023-06_2023-07"),
        (["--redo", "cube", "--month", "July"], "YYYY-MM"),
    ],
)
def test_a_redo_that_cannot_be_meant_is_refused(finished, options, message):
    result = cli("run", job_of(finished), *options)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_a_second_map_leaves_the_first_ones_estimate_and_export(farm):
    job = job_of(farm)
    sample = pd.read_csv(pipeline.assess(job, size=80)["sample"])
    east, north = catalog.transformer(4326, LAND.epsg).transform(sample["lon"], sample["lat"])
    sample["cover"] = np.array(LAND.names)[LAND.cover[rasterio.transform.rowcol(LAND.transform, east, north)]]
    sample.to_csv(farm.folder / "reference.csv", index=False)
    pipeline.assess(job, reference=farm.folder / "reference.csv")
    pipeline.export(job, farm.folder / "handed-on", ["cover"])

    job = job_of(farm, maps={"cover": farm.map(labels="points.csv"), "biomass": farm.map("biomass")})
    assert "from a random sample" in pipeline.run(job).stages["map"]["headlines"]["cover"]
    assert pipeline.export(job, farm.folder / "handed-on", ["cover", "biomass"]).written == 1


def test_new_maps_take_the_old_report_down_and_a_failed_export_leaves_the_old_one_whole(farm):
    job = job_of(farm)
    old = pipeline.export(job, layers=["cover"])
    listed = {path: path.read_bytes() for path in farm.folder.glob("out/export/**/*.*")}
    drop_a_label(farm)
    pipeline.map(job)
    assert not (farm.folder / "out/report.html").exists()
    assert len(list(farm.folder.glob("out/reports/*/*.html"))) == 1

    with killed_at(lambda operation, url: url.endswith("collection.json")):
        pipeline.export(job, layers=["cover"])
    assert {path: path.read_bytes() for path in listed} == listed
    assert pipeline.export(job, layers=["cover"]).collection == old.collection


DAMAGE = {
    "missing": os.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 5),
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[:-9] + bytes(9)),
}


@pytest.fixture
def _large(monkeypatch):
    """Then no file is checked unless it is read, or that is asked for."""
    monkeypatch.setattr(runs, "SMALL_TILES", 0)


@pytest.mark.usefixtures("_large")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_shard_of_the_cube_that_is_found_lost_when_it_is_read_is_named_and_made_again(farm, finished, damage):
    shard = farm.folder / "out/cube.zarr/utm31n/0/B08/c/1/0/1"
    DAMAGE[damage](shard)
    result = pipeline.run(job_of(farm), redo="map")
    assert any(str(shard) in warning for warning in result.warnings)
    assert result.stages["cube"]["made"] == 1
    xr.testing.assert_equal(maps_of(farm), maps_of(finished))


@pytest.mark.usefixtures("_large")
@pytest.mark.parametrize("damage", ["missing", "overwritten"])
def test_a_lost_shard_of_a_large_map_fails_its_readers_until_verify_has_made_it_again(farm, finished, damage):
    job = job_of(farm)
    shard = farm.folder / "out/maps.zarr/utm31n/0/cover/c/0/1"
    DAMAGE[damage](shard)
    result = cli("export", job)
    assert (result.exit_code, str(shard) in result.stderr, "--verify" in result.stderr) == (1, True, True)
    with pytest.raises(pipeline.UnfinishedError, match="cover/c/0/1"):
        pipeline.open_maps(job).cover.compute()
    assert pipeline.run(job, verify=True).stages["map"]["made"] == 1
    xr.testing.assert_equal(maps_of(farm), maps_of(finished))


@pytest.mark.usefixtures("_large")
def test_without_the_places_of_its_labels_a_map_is_not_assessed_until_a_run_has_them_again(farm, finished):
    job = job_of(farm)
    [places] = farm.folder.glob("out/labels/places/*")
    places.unlink()
    for options in ([], ["--as-stored"]):
        result = cli("assess", job, "--reference", farm.folder / "points.csv", "--design", "simple", *options)
        assert (result.exit_code, places.name in result.stderr) == (2, True)
    assert pipeline.run(job).stages["map"]["made"] == 0
    assert places.read_bytes() == (finished.folder / "out/labels/places" / places.name).read_bytes()


@pytest.mark.usefixtures("_large")
def test_a_lost_file_of_samples_is_made_again_before_training(farm):
    tiny = {"width": 16, "depth": 1, "decoder_depth": 1, "epochs": 1, "batch": 16}
    job = job_of(farm, maps={}, samples={"pixels": 16, "site_size": 16}, pretrain=tiny)
    pipeline.samples(job)
    shard = min(farm.folder.glob("out/samples/shards/*/*"))
    content = shard.read_bytes()
    DAMAGE["truncated"](shard)
    assert any(str(shard) in warning for warning in pipeline.pretrain(job).warnings)
    assert shard.read_bytes() == content


def test_a_zarr_variable_is_refused_for_a_raster_file(farm):
    result = cli("run", job_of(farm, s2={"assets": {"B02": {"variable": "blue"}}}))
    assert (result.exit_code, "has no `variable`" in result.stderr) == (2, True)


def test_maps_stay_current_when_their_cube_is_deleted(farm):
    shutil.rmtree(farm.folder / "out/cube.zarr")
    assert not pipeline.status(job_of(farm)).complete
    assert pipeline.export(job_of(farm), layers=["cover"]).written == 1
    stages = pipeline.run(job_of(farm)).stages
    assert (stages["cube"]["made"], stages["map"]["made"]) == (12, 0)


@pytest.mark.parametrize("lose", [withdraw, delete_files, delete_with_items])
def test_a_month_whose_scenes_are_gone_is_kept_and_named_even_when_it_is_stale(farm, finished, lose):
    lose(farm, "20230615")
    assert pipeline.status(job_of(farm)).complete
    job = job_of(farm, s2={"cloud_buffer": 50})
    result = pipeline.run(job)
    assert any("2023-06 is kept" in warning and "S2_20230615" in warning for warning in result.warnings)
    xr.testing.assert_equal(cube_of(farm).isel(time=0), cube_of(finished).isel(time=0))
    assert cube_of(farm).s2_count[1].sum() < cube_of(finished).s2_count[1].sum()
    assert pipeline.export(job, layers=["cover"]).written == 1


def test_a_withdrawn_scene_is_dropped_from_its_month_only_on_request(farm, finished):
    withdraw(farm, "20230615")
    pipeline.cube(job_of(farm, period={"start": "2023-08", "months": 1}))
    withdraw(farm, "202307")
    assert pipeline.run(job_of(farm)).stages["cube"]["made"] == 0
    pipeline.run(job_of(farm), redo="cube")
    counts = cube_of(farm).s2_count
    assert counts[0].max() == cube_of(finished).s2_count[0].max() - 1
    xr.testing.assert_equal(counts[1], cube_of(finished).s2_count[1])


def test_a_scene_that_is_processed_again_takes_the_place_of_the_old_one(farm):
    item = farm.folder / "catalog/sentinel-2-l2a/S2_20230615.json"
    item.write_text(json.dumps(json.loads(item.read_text()) | {"id": "S2_20230615_again"}))
    result = pipeline.cube(job_of(farm))
    assert (result.stages["cube"]["made"], result.warnings) == (6, [])


def test_a_month_whose_files_have_left_a_server_is_kept(farm):
    with serve_folder(farm.folder) as server:
        remote = {"catalog": f"{server.url}/catalog/catalog.json"}
        pipeline.cube(job_of(farm, s2=remote, output="remote"))
        before = farm.read(farm.folder / "remote/cube.zarr")
        delete_files(farm, "20230615")
        job = job_of(farm, s2=remote | {"cloud_buffer": 50}, output="remote", maps={})
        assert any("2023-06 is kept" in warning for warning in pipeline.cube(job).warnings)
    xr.testing.assert_equal(farm.read(farm.folder / "remote/cube.zarr").isel(time=0), before.isel(time=0))
    assert pipeline.status(job).complete


def test_labels_can_be_edited_when_only_their_saved_series_are_left(farm):
    shutil.rmtree(farm.folder / "out/cube.zarr")
    delete_files(farm, "2023")
    drop_a_label(farm)
    result = pipeline.fit(job_of(farm, cube={"keep": "none"}))
    assert any("scenes under the labels are gone, of s2 2023-06" in warning for warning in result.warnings)
    fitted = result.stages["fit"]["cover"]
    assert (fitted["refitted"], fitted["pixels"]) == (True, 89)


def test_growth_keeps_the_weather_of_other_months(tmp_path):
    """The larger region needs more of the weather's cells."""
    farm = Farm.write(tmp_path, Landscape((16, 1200), left=499_840, top=5_404_160), months=2, labels=4)
    west, south, _, north = catalog.footprint(farm.land).bounds
    (tmp_path / "part.geojson").write_text(
        shapely.to_geojson(catalog.footprint(farm.land) & shapely.box(west, south, west + 0.002, north))
    )
    keys = {"sources": farm.sources("weather"), "maps": {}}
    pipeline.cube(farm.job(tmp_path, **keys, period={"start": "2023-04", "months": 1}, region={"file": "part.geojson"}))
    before = read(tmp_path / "out/cube.zarr", "utm31n/weather")
    pipeline.cube(farm.job(tmp_path, **keys, period={"start": "2023-05", "months": 1}))
    grown = read(tmp_path / "out/cube.zarr", "utm31n/weather")
    xr.testing.assert_equal(grown.sel(time=before.time, longitude=before.longitude), before)
    assert grown.temperature_2m[1].notnull().all()


@pytest.mark.slow
def test_tiles_that_were_mapped_while_their_weather_was_gone_are_mapped_again_when_it_is_back(farm, tmp_path):
    """The region grows onto other cells, and into another zone."""
    kelvin = np.broadcast_to(28_000 + 100 * np.arange(20, dtype="uint16"), (20, 20))
    for band, values in (("temperature-mean", kelvin), ("precipitation-flux", np.full((20, 20), 5000, "uint16"))):
        for month in ("2023-06", "2023-07"):
            scenes.write_raster(tmp_path / f"weather/{month}/{band}.tif", values, 4326, 4.95, 49.05, 0.1)
    sources = {
        "s2": None,
        "s1": None,
        "dem": None,
        "weather": {"pattern": f"{tmp_path}/weather/{{month}}/{{band}}.tif"},
    }

    def run(output, *longitudes):
        squares = [shapely.box(west, 48, west + 0.001, 48.001) for west in longitudes]
        (farm.folder / "region.geojson").write_text(shapely.to_geojson(shapely.MultiPolygon(squares)))
        job = job_of(farm, sources=sources, maps={}, embeddings=True, output=output, grid={"tile": 256})
        return pipeline.run(job)

    run("grown", 5.4)
    (tmp_path / "weather/2023-06").rename(tmp_path / "away")
    assert any("2023-06 is kept" in warning for warning in run("grown", 5.4, 5.8, 6.1).warnings)
    (tmp_path / "away").rename(tmp_path / "weather/2023-06")
    run("grown", 5.4, 5.8, 6.1)
    run("fresh", 5.4, 5.8, 6.1)
    for zone in ("utm31n/0", "utm32n/0"):
        grown, fresh = (read(farm.folder / name / "maps.zarr", zone).embedding_scale for name in ("grown", "fresh"))
        assert fresh.count() > 0
        xr.testing.assert_equal(grown, fresh)


@pytest.mark.slow
def test_a_label_that_was_added_while_a_scene_was_withdrawn_is_read_again_when_it_is_back(farm):
    listing = farm.folder / "catalog/sentinel-2-l2a/collection.json"
    whole_listing = listing.read_text()
    labels = pd.read_csv(farm.folder / "points.csv")

    def fit(output, rows):
        labels[:rows].to_csv(farm.folder / "points.csv", index=False)
        job = job_of(farm, cube={"keep": "none"}, output=output)
        pipeline.plan(job)
        pipeline.fit(job)
        [head] = farm.folder.glob(f"{output}/heads/*/cover.safetensors")
        return Head.from_bytes(head.read_bytes(), "").card.labels.ndvi

    fit("edited", 40)
    withdraw(farm, "20230615")
    fit("edited", 89)
    listing.write_text(whole_listing)
    assert fit("edited", 90) == fit("fresh", 90)
