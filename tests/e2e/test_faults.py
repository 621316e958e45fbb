"""Locks, interruptions and a full disk."""

import errno
import json
import signal

import pytest
import xarray as xr

from prestomap import pipeline
from prestomap.pipeline.cube import ingest, review
from tests.support.commands import started, until
from tests.support.jobs import cli, read


@pytest.fixture(scope="module")
def clean(farm, tmp_path_factory, ray_cluster):
    pipeline.run(job := farm.job(tmp_path_factory.mktemp("clean")))
    return job.parent / "out"


@pytest.mark.slow
def test_a_second_run_is_refused_ctrl_c_is_clean_and_a_killed_runs_lock_is_taken_over(farm, clean, tmp_path):
    def records():
        return len(list(tmp_path.glob("out/records/cube-*/*/s?/**/*.json")))

    job = farm.job(tmp_path, compute={"workers": 1})
    with started("run", job, log=tmp_path / "log") as first:
        until(records)
        assert "Another run is working" in cli("run", job).stderr
        assert pipeline.status(job).state == "running"
        first.send_signal(signal.SIGINT)
        assert first.wait(60) == 130
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert pipeline.status(job).state == "interrupted"

    before = records()
    with started("run", job, log=tmp_path / "log"):
        until(lambda: records() > before)
    assert pipeline.status(job).state == "died"

    assert pipeline.run(job).stages["cube"]["kept"] > before
    xr.testing.assert_equal(read(tmp_path / "out/maps.zarr"), read(clean / "maps.zarr"))
    assert cli("status", job).exit_code == 0


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_leaves_the_stores_readable(farm, clean, tmp_path, monkeypatch):
    class Filling(ingest.CompositeBatch):
        def run(self, shared):
            if self.pieces[0].sensor_month.sensor == "s1":
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().run(shared)

    monkeypatch.setattr(review, "CompositeBatch", Filling)
    result = cli("run", job := farm.job(tmp_path))
    assert (result.exit_code, "No space left" in result.stderr) == (1, True)
    assert not xr.open_datatree(tmp_path / "out/cube.zarr", engine="zarr").load().attrs["complete"]
    monkeypatch.undo()
    pipeline.run(job)
    xr.testing.assert_equal(read(tmp_path / "out/maps.zarr"), read(clean / "maps.zarr"))


@pytest.mark.slow
def test_each_run_leaves_a_record(clean):
    record = json.loads(next(clean.glob("runs/*.json")).read_text())
    assert (record["state"], record["job"]["period"]["start"], len(record["weights"])) == ("complete", "2023-05", 32)
    assert record["progress"]["map"]["made"] == 2
    assert {"prestomap", "ray", "torch"} <= record["versions"].keys()
    composite = json.loads(next(clean.glob("records/cube-*/*/s1/2023-06/*.json")).read_text())
    assert [entry["details"]["scenes"] for entry in composite["entries"].values()] == [["S1_20230615"]] * 2
