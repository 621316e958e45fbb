"""What `submit` sends. tests/e2e/test_machines.py sends it to a cluster."""

import os
import shlex
import subprocess
import sys

import pytest

from prestomap import pipeline
from prestomap.pipeline.operations import submit
from tests.support.commands import own_environment
from tests.support.jobs import cli
from tests.support.servers import closed_port


@pytest.fixture
def sent(monkeypatch):
    """The words of each command, and the content of its files."""
    found = []

    def send(address, folder, entrypoint, passed_on, follow):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.glob("files/*/*")}
        found.append((shlex.split(entrypoint), files))

    monkeypatch.setattr(submit, "send", send)
    return found


def test_a_reference_goes_with_the_job_and_its_name_stays_one_word(farm, tmp_path, sent):
    reference = tmp_path / "it's $(checked); all.csv"
    reference.write_text("lon,lat")
    options = ["--map", "cover", f"--reference={reference}"]
    assert cli("submit", farm.job(tmp_path), "--address", "head", "--command", "assess", "--", *options).exit_code == 0
    [(words, files)] = sent
    assert words[:-1] == ["prestomap", "assess", "job.yaml", "--map", "cover", "--reference"]
    assert files[words[-1]] == b"lon,lat"


def test_a_sample_is_written_to_the_output_which_outlives_the_cluster(farm, tmp_path, sent):
    pipeline.submit(farm.job(tmp_path), "head", "assess", options=["--map", "cover"])
    assert sent[0][0][-1].startswith(f"{tmp_path}/out/assessments/submitted/")


def test_files_that_the_dashboard_would_refuse_are_refused_at_once(farm, tmp_path, sent):
    from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE

    with (tmp_path / "zones.gpkg").open("wb") as file:
        file.truncate(DASHBOARD_CLIENT_MAX_SIZE)
    with pytest.raises(pipeline.JobError, match=r"zones\.gpkg, the job's files pass 99 MB"):
        pipeline.submit(farm.job(tmp_path), "head", "assess", options=["--zones", str(tmp_path / "zones.gpkg")])
    assert not sent


def test_the_callers_environment_is_left_as_it_was(farm, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    with pytest.raises(pipeline.JobError, match="could not be sent"):
        pipeline.submit(farm.job(tmp_path), f"127.0.0.1:{closed_port()}", "cube")
    assert os.environ["RAY_ADDRESS"] == "127.0.0.1:1"


@pytest.mark.slow
def test_a_job_can_run_here_after_one_was_sent_with_a_clusters_token(farm, tmp_path):
    code = f"""
import contextlib
from prestomap import pipeline
with contextlib.suppress(pipeline.JobError):
    pipeline.submit("job.yaml", "127.0.0.1:{closed_port()}", "cube")
pipeline.cube("job.yaml")
"""
    farm.job(tmp_path, compute={"address": "local"})
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=own_environment(RAY_AUTH_TOKEN="theirs"), check=True)
    assert pipeline.open_cube(tmp_path / "job.yaml").attrs["complete"]
