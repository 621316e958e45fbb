"""A large output goes by its summaries, and must come to the same maps as one that is looked at whole."""

import os
import shutil
from contextlib import contextmanager

import pytest
import shapely
import xarray as xr

from prestomap import pipeline
from prestomap.pipeline.cube import ingest, listing
from prestomap.pipeline.storage.output import Output
from tests.support.inline import after, killed_at
from tests.support.jobs import Farm
from tests.support.large import as_if_large

pytestmark = pytest.mark.usefixtures("no_ray")


@pytest.fixture(scope="module")
def estate(farm, tmp_path_factory):
    """A copy, since some tests change its scenes. Its mask is a triangle that leaves some tiles out."""
    folder = tmp_path_factory.mktemp("estate") / "farm"
    shutil.copytree(farm.folder, folder)
    west, south, east, north = shapely.from_geojson((folder / "region.geojson").read_text()).bounds
    triangle = shapely.Polygon([(west, south), (east, south), (west, north)])
    (folder / "mask.geojson").write_text(shapely.to_geojson(triangle))
    return Farm(folder, farm.land)


def job_of(estate, folder, start="2023-05", cloud_buffer=0, **changes):
    sources = estate.sources("s2", "s1")
    sources["s2"]["cloud_buffer"] = cloud_buffer
    settings = {
        "period": {"start": start, "months": 2},
        "label_period": {"start": "2023-04", "months": 5},
        "sources": sources,
        "maps": {"cover": estate.map(features="series", smooth=15)},
        "mask": {"file": str(estate.folder / "mask.geojson")},
        "grid": {"tile": 16},
    }
    return estate.job(folder, **settings | changes)


def maps_in(folder):
    return xr.open_datatree(folder / "out/maps.zarr", engine="zarr")["utm31n"].load()


def assert_same_maps(one, other):
    for level in ("0", "1"):
        xr.testing.assert_equal(maps_in(one)[level].to_dataset(), maps_in(other)[level].to_dataset())


@pytest.fixture(scope="module")
def as_small(estate, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    pipeline.map(job_of(estate, folder))
    return folder


@pytest.fixture(scope="module")
def finished(estate, as_small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    with as_if_large():
        pipeline.map(job_of(estate, folder))
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    shutil.copytree(finished / "out", tmp_path / "out")
    with as_if_large():
        yield tmp_path


@contextmanager
def records_read():
    """The names of those of tiles and sheets."""
    names = []
    read = Output.read

    def noting(output, name, *arguments):
        if name.startswith("records/") and name.rpartition("/")[2].startswith("x"):
            names.append(name)
        return read(output, name, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Output, "read", noting)
        yield names


def test_blocks_and_batches_change_no_pixel(finished, as_small):
    assert len(list(finished.glob("out/records/cube-*/summaries/cube/*/*"))) > 4
    assert_same_maps(finished, as_small)


@pytest.mark.slow
def test_nor_do_they_with_no_cube(estate, as_small, tmp_path):
    with as_if_large():
        pipeline.map(job := job_of(estate, tmp_path, cube={"keep": False}))
        with records_read() as names:
            assert pipeline.map(job).stages["map"]["made"] == 0
    assert names == []
    assert_same_maps(tmp_path, as_small)


def test_status_and_a_run_with_nothing_to_do_read_no_record_of_a_tile(estate, folder):
    job = job_of(estate, folder)
    with records_read() as names:
        assert pipeline.status(job).complete
        stages = pipeline.map(job).stages
    assert names == []
    assert (stages["cube"]["made"], stages["map"]["made"], stages["map"]["kept"]) == (0, 0, stages["plan"]["tiles"])


def test_the_next_month_reads_the_records_of_that_month_alone(estate, folder):
    with records_read() as names:
        stages = pipeline.cube(job_of(estate, folder, start="2023-06", maps={})).stages
    assert {name.split("/")[4] for name in names if name.startswith("records/cube-")} == {"2023-07"}
    assert stages["cube"]["made"] == stages["cube"]["kept"]


def test_an_edit_that_is_taken_back_after_a_kill_leaves_nothing_behind(estate, folder, as_small):
    is_due = after(30)
    with killed_at(lambda operation, url: "cube.zarr/utm31n/0/B" in url and is_due(operation, url)) as made:
        pipeline.cube(job_of(estate, folder, cloud_buffer=40))
    assert made[-1][0] == "killed"
    job = job_of(estate, folder)
    assert pipeline.cube(job).stages["cube"]["made"] > 0
    xr.testing.assert_equal(pipeline.open_cube(job).load(), pipeline.open_cube(as_small / "job.yaml").load())


def test_a_month_that_is_deleted_with_its_records_is_not_mapped_as_empty(estate, folder, as_small):
    """As a bucket's rule for old objects would leave it."""
    [records] = folder.glob("out/records/cube-*/utm31n/s1/2023-05")
    for lost in (records, *folder.glob("out/cube.zarr/utm31n/0/V?/c/0")):
        shutil.rmtree(lost)
    result = pipeline.run(job_of(estate, folder), redo="map")
    assert any("has lost its record" in warning for warning in result.warnings)
    assert_same_maps(folder, as_small)


def test_a_lost_search_is_made_again(estate, folder):
    lost = next(folder.glob("out/plan/s2/*/*.json"))
    content = lost.read_bytes()
    lost.write_bytes(content[:-9])
    job = job_of(estate, folder)
    assert pipeline.status(job).stale == f"{lost} is lost"
    assert pipeline.map(job).stages["map"]["made"] == 0
    assert lost.read_bytes() == content


def test_a_scene_that_is_replaced_while_it_is_read_ends_the_run_and_the_next_reads_it(estate, tmp_path, monkeypatch):
    """Else the maps would be made from the old file, and be recorded as those of the new."""
    scene = next(estate.folder.glob("catalog/*/S1_202305*/VV*.tif"))
    written = scene.stat().st_mtime
    run = ingest.CompositeBatch.run

    def replacing(batch, shared):
        report = run(batch, shared)
        os.utime(scene, (written + 10, written + 10))
        listing._listing.cache_clear()  # As for a worker that comes later.
        return report

    monkeypatch.setattr(ingest.CompositeBatch, "run", replacing)
    job = job_of(estate, tmp_path, maps={}, mask=None, sources=estate.sources("s1"), grid={"tile": 128})
    try:
        with pytest.raises(pipeline.UnfinishedError, match="Files changed while `cube` was reading them"):
            pipeline.cube(job)
        assert pipeline.cube(job).stages["cube"]["made"] > 0
    finally:
        os.utime(scene, (written, written))
