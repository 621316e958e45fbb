"""A job with only a region, a period and an output, against the default providers on loopback."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from prestomap import pipeline
from tests.support import scenes
from tests.support.jobs import cli, read, write_job
from tests.support.provider import API, SECRET, provider
from tests.support.servers import Reply, file_reply, serve

pytestmark = pytest.mark.usefixtures("ray_when_slow")


def default_job(farm, folder, network, **changes):
    job = {"region": {"file": str(farm.folder / "region.geojson")}, "period": {"start": "2023-05", "months": 2}}
    return write_job(folder, job | {"output": "out", "network": network, "grid": {"tile": 64}} | changes)


@pytest.fixture(scope="module")
def clean(farm, tmp_path_factory):
    with provider(farm, folder := tmp_path_factory.mktemp("clean")) as fake:
        pipeline.run(default_job(farm, folder, fake.network))
    return folder / "out/cube.zarr"


def test_the_default_providers_give_the_cube_of_the_same_files_read_locally(farm, clean, tmp_path):
    pipeline.cube(farm.job(tmp_path, period={"start": "2023-05", "months": 2}))
    xr.testing.assert_equal(read(clean), read(tmp_path / "out/cube.zarr"))
    np.testing.assert_allclose(read(clean, "utm31n/weather").total_precipitation, 0.003, rtol=1e-5)


@pytest.mark.slow
def test_faults_change_nothing_and_no_token_is_kept(farm, clean, tmp_path, caplog):
    """Field report 5 as well: tokens die between tiles."""
    caplog.set_level(logging.DEBUG)
    with provider(farm, tmp_path, faulty=True) as fake:
        result = cli("run", default_job(farm, tmp_path, fake.network))
    assert result.exit_code == 0, result.stderr
    assert set(fake.faults) == {"429", "500", "503", "cut", "stall", "expired"}
    xr.testing.assert_equal(*(xr.open_datatree(store, engine="zarr") for store in (clean, tmp_path / "out/cube.zarr")))

    import ray

    logs = ray._private.worker.global_worker.node.get_logs_dir_path()
    files = [
        path for folder in (tmp_path / "out", type(tmp_path)(logs)) for path in folder.rglob("*") if path.is_file()
    ]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert SECRET not in result.output + caplog.text


def test_an_unreadable_item_fails_its_tiles_until_it_is_mended_or_excluded(farm, clean, tmp_path):
    """Field report 6."""
    with provider(farm, tmp_path) as fake:
        network, fake.broken = fake.network | {"attempts": 3}, {"S2_20230615/SCL"}
        result = cli("run", default_job(farm, tmp_path, network), "--json")
        assert result.exit_code == 1
        assert "item S2_20230615" in result.stderr
        assert SECRET not in result.output
        assert json.loads(result.stdout)["stages"]["cube"]["failed"] == 2
        assert not xr.open_datatree(tmp_path / "out/cube.zarr", engine="zarr").attrs["complete"]

        without = default_job(farm, tmp_path, network, sources={"s2": {"exclude": ["S2_20230615"]}})
        assert pipeline.run(without).stages["cube"]["made"] == 2
        fake.broken = set()
        assert pipeline.run(default_job(farm, tmp_path, network)).stages["cube"]["made"] == 2
    xr.testing.assert_equal(read(clean), read(tmp_path / "out/cube.zarr"))


def test_era5_is_read_through_stac_and_months_after_its_end_are_named_and_masked(data, farm, tmp_path):
    """Field report 10, with the collection's real items."""
    items = [json.loads(path.read_text()) for path in data.glob("stac/*/items/era5-pds/*.json")]
    hours, axes = pd.date_range("2020-12-01", periods=744, freq="h"), {"latitude": (49, 48.75, 48.5)}
    for name, values in {
        "air_temperature_at_2_metres": (275, "K"),
        "precipitation_amount_1hour_Accumulation": (1e-4, "m"),
    }.items():
        scenes.write_weather(tmp_path / f"{name}.zarr", hours, **axes, **{name: values})

    def respond(request):
        if "/token/" in request.path:
            return Reply({"msft:expiry": "2999-01-01T00:00:00Z", "token": "sig=key"})
        if "blob" in request.path:
            return (
                file_reply(tmp_path / request.path.partition("/12/")[2], request)
                if request.query
                else Reply(status=403)
            )
        return Reply(
            {"features": items, "links": [{"rel": "search", "href": f"https://{API}/search", "method": "POST"}]}
        )

    sources = farm.sources("dem") | {"weather": "planetary-computer"}
    with serve(respond) as server:
        network = {"mirrors": {"https://": f"{server.url}/"}}
        result = pipeline.run(
            default_job(farm, tmp_path, network, sources=sources, period={"start": "2020-12", "months": 3})
        )
    assert "weather has nothing for 2021-01, 2021-02" in result.warnings[0]
    weather = read(tmp_path / "out/cube.zarr", "utm31n/weather").isel(latitude=1, longitude=1)
    np.testing.assert_allclose(weather.temperature_2m, [275, np.nan, np.nan])
    np.testing.assert_allclose(weather.total_precipitation, [0.0024, np.nan, np.nan], rtol=1e-5)


def test_doctor_tries_everything_and_says_what_to_mend(farm, tmp_path):
    with provider(farm, tmp_path) as fake:
        job = default_job(farm, tmp_path, fake.network, model={"weights": str(farm.folder / "untrained.safetensors")})
        assert cli("doctor", job).exit_code == 0
        fake.broken = {"sentinel-1-rtc"}
        result = cli("doctor", job, "--json")
    checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
    assert result.exit_code == 1
    assert [name for name, check in checks.items() if not check["ok"]] == ["s1"]
    assert list(checks) == ["s2", "s1", "weather", "dem", "output", "weights", "ray"]
    assert "`s1: null`" in checks["s1"]["finding"]
    assert "temperature_2m is about 290" in checks["weather"]["finding"]
    assert not (tmp_path / "out").exists()
