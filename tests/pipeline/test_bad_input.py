"""What can be known early is refused early: with a message, exit code 2, and no cube."""

import pandas as pd
import pytest

from tests.support.jobs import cli


def refusal(job):
    result = cli("run", job)
    assert result.exit_code == 2
    assert not (job.parent / "out/cube.zarr").exists()
    return result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.rename(columns={"cover": "covers"}), "no column `cover`"),
        (lambda table: table.assign(lon=table.lon + 1), "no label that a satellite observed. They span [3.99"),
        (lambda table: table.assign(lon=table.lat, lat=table.lon), "they fit if lon and lat are swapped"),
        (lambda table: table.assign(cover="wheat"), "every usable label is `wheat`"),
        (lambda table: table.assign(cover=""), "every `cover` is empty"),
        (lambda table: table.iloc[:0], "has no rows"),
    ],
)
def test_unusable_labels(farm, tmp_path, change, message):
    change(pd.read_csv(farm.folder / "points.csv")).to_csv(tmp_path / "bad.csv", index=False)
    assert message in refusal(farm.job(tmp_path, maps={"cover": farm.map(labels="bad.csv")}))


def test_text_in_a_regression(farm, tmp_path):
    assert "line 2: `cover` is" in refusal(farm.job(tmp_path, maps={"cover": farm.map(task="regression")}))


def test_a_region_without_scenes(farm, tmp_path):
    message = refusal(farm.job(tmp_path, region={"bbox": [10, 10, 10.01, 10.01]}, maps={}))
    assert "no scenes" in message
    assert "[10, 10, 10.01, 10.01]" in message


def test_a_period_without_scenes(farm, tmp_path):
    assert "from 2020-01 to 2020-12" in refusal(farm.job(tmp_path, period={"start": "2020-01"}))


def test_a_misspelt_collection(farm, tmp_path):
    sources = farm.sources()
    sources["s2"]["collection"] = "sentinel2"
    assert "no collection `sentinel2`" in refusal(farm.job(tmp_path, sources=sources))


def test_corrupt_weights(farm, tmp_path):
    (tmp_path / "model.pt").write_bytes(b"half a download")
    assert "model.pt is corrupt" in refusal(farm.job(tmp_path, model={"weights": "model.pt"}))


def test_an_output_that_holds_something_else(farm, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/thesis.tex").write_text("mine")
    assert "already holds something else (thesis.tex)" in refusal(farm.job(tmp_path))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["thesis.tex"]


def test_a_job_file_that_is_not_there(tmp_path):
    assert "`prestomap init` writes a job file" in refusal(tmp_path / "job.yaml")
