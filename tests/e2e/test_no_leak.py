"""Invented credentials in a job reach no file of the output, and no message."""

import logging
import ntpath
import os
from pathlib import Path

import pytest
import ray

from prestomap import pipeline
from tests.support.jobs import cli
from tests.support.servers import Reply, file_reply, serve


def leaks(folder):
    return [path for path in folder.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.fixture
def server(farm):
    """It serves the catalogue below any first folder, and like many servers repeats the path in an error."""

    def respond(request):
        path = farm.folder / "catalog" / request.path.split("/", 2)[2]
        if path.is_file() and not any(name in request.path for name in found.lost):
            return file_reply(path, request)
        return Reply(f"Cannot GET {request.path}?{'&'.join(request.query)}".encode(), 404)

    with serve(respond) as found:
        found.lost = []
        yield found


def radar_job(farm, folder, url, **changes):
    sources = farm.sources("s1")
    sources["s1"]["catalog"] = url
    keys = {"sources": sources, "maps": {"cover": farm.map()}, "network": {"attempts": 1}}
    return farm.job(folder, **keys | changes)


@pytest.mark.parametrize(
    "url", ["me@org.test:SECRET@HOST/a/catalog.json", "me:p@SECRET@HOST/a/catalog.json", "HOST/a/catalog.json?SECRET"]
)
def test_a_plan_keeps_no_user_password_or_query(farm, server, tmp_path, url):
    result = cli("plan", radar_job(farm, tmp_path, "http://" + url.replace("HOST", server.url[7:])), "--json")
    assert result.exit_code == 0, result.stderr
    assert "SECRET" not in result.output
    assert leaks(tmp_path / "out") == []


@pytest.mark.usefixtures("ray_when_slow")
def test_a_key_in_the_path_stays_out_of_a_failed_run_and_of_the_whole_one_after_it(farm, server, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    job = radar_job(farm, tmp_path, f"{server.url}/SECRET/catalog.json", embeddings=True)
    server.lost = ["S1_20230615/VV"]
    failed = cli("run", job, "--json")
    assert (failed.exit_code, "item S1_20230615" in failed.stderr) == (1, True)
    assert leaks(tmp_path / "out") == []

    server.lost = []
    assert cli("plan", job).exit_code == 0
    server.requests.clear()
    whole = cli("run", job, "--json")
    assert whole.exit_code == 0, whole.stderr
    assert {Path(request.path).suffix for request in server.requests} <= {".tif"}  # The saved search serves.
    assert "SECRET" not in failed.output + whole.output + caplog.text
    assert leaks(tmp_path / "out") == []


@pytest.mark.parametrize("lost", ["catalog.json", "S1_20230615.json"])
def test_a_server_that_repeats_the_key_is_not_quoted_with_it(farm, server, tmp_path, lost):
    server.lost = [lost]
    result = cli("plan", radar_job(farm, tmp_path, f"{server.url}/SECRET/catalog.json"))
    assert "404" in result.stderr
    assert lost in result.stderr
    assert "SECRET" not in result.output
    assert leaks(tmp_path / "out") == []


@pytest.mark.parametrize(
    "place",
    [
        lambda url: {"model": {"weights": f"{url}/weights.safetensors"}},
        lambda url: {"maps": {"cover": {"fitted": f"{url}/cover.safetensors"}}},
        lambda url: {"maps": {"cover": {"task": "classification", "labels": f"{url}/a.csv", "column": "a"}}},
        lambda url: {"region": {"file": f"{url}/region.gpkg"}},
        lambda url: {"mask": {"raster": f"{url}/mask.tif?SECRET"}},
        lambda url: {"mask": {"raster": "http://me:pass/SECRET@127.0.0.1/mask.tif"}},
        lambda url: {"network": {"mirrors": {"https://SECRET@example.org": url}}, "mask": {"raster": "absent.tif"}},
        lambda url: {"output": "s3://key:SECRET@bucket/out"},
    ],
)
def test_a_url_under_any_other_key_is_kept_private_too(farm, server, tmp_path, place):
    url = f"http://me@org.test:SECRET@{server.url[7:]}/SECRET"
    job = radar_job(farm, tmp_path, str(farm.folder / "catalog/catalog.json"), **place(url))
    result = cli("run", job, "--json")
    assert result.exit_code == 2
    assert "SECRET" not in result.output
    assert leaks(tmp_path / "out") == []


def test_by_windows_rules_too_the_embedded_ray_finds_the_file_that_keeps_it_from_calling_out(monkeypatch):
    def init(**settings):
        home = ntpath.expanduser("~")
        seen.append((Path(home, "ray_bootstrap_config.yaml").is_file(), settings["runtime_env"]["env_vars"]))

    seen = []
    monkeypatch.setenv("USERPROFILE", str(Path.home()))
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr("prestomap.pipeline.runtime.embedded._running", False)
    with pipeline.embedded_ray():
        assert os.environ["USERPROFILE"] == str(Path.home())
    assert seen == [(True, {"HOME": str(Path.home()), "USERPROFILE": str(Path.home())})]
