"""Weather stores that lose chunks, for good or for a while."""

import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from prestomap import pipeline
from prestomap.pipeline.operations.currency import why_stale
from tests.support.jobs import cli, read
from tests.support.servers import Reply, file_reply, serve

pytestmark = pytest.mark.usefixtures("no_ray")

# Each day is a degree warmer than the last, from 270 K.
MEAN_KELVIN = 284.5
RAIN = 0.002


def write_store(path, kelvin=270 + np.arange(30.0)):  # noqa: B008
    """June, in chunks of five days. An absent chunk reads as NaN K, and as no rain."""
    axes = {
        "time": pd.date_range("2023-06-01", periods=len(kelvin)),
        "lat": np.arange(50, 47, -0.5),
        "lon": np.arange(1.5, 4.5, 0.5),
    }
    ones = np.ones((len(kelvin), 6, 6))
    arrays = {
        "t2m": (list(axes), ones * kelvin[:, None, None], {"units": "K"}),
        "tp": (list(axes), ones * RAIN, {"units": "m/day"}),
    }
    encoding = {"t2m": {"chunks": (5, 6, 6)}, "tp": {"chunks": (5, 6, 6), "fill_value": 0.0}}
    xr.Dataset(arrays, axes).to_zarr(path, mode="w", zarr_format=3, encoding=encoding)
    return path


def job_with(farm, folder, store, **settings):
    sources = farm.sources("dem") | {"weather": {"zarr": str(store), **settings}}
    period = {"start": "2023-06", "months": 1}
    return farm.job(folder, sources=sources, period=period, maps={}, embeddings=True, network={"attempts": 1})


def assert_weather(folder, kelvin=MEAN_KELVIN):
    weather = read(folder / "out/cube.zarr", "utm31n/weather")
    assert_allclose(weather.temperature_2m, kelvin, rtol=1e-6)
    assert_allclose(weather.total_precipitation, RAIN, rtol=1e-6)


def embeddings(folder):
    return read(folder / "out/maps.zarr").embedding_scale


@pytest.mark.parametrize("chunks", ["t2m/c/*", "t2m/c/0", "tp/c/0"])
def test_a_stored_month_is_kept_and_named_when_its_chunks_are_deleted(farm, tmp_path, chunks):
    store = write_store(tmp_path / "w.zarr")
    job = job_with(farm, tmp_path, store)
    pipeline.run(job)
    for folder in list(store.glob(chunks)):
        shutil.rmtree(folder)
    for _ in range(2):
        result = pipeline.run(job)
        assert any("2023-06 is kept" in warning and "/c/0/0/0" in warning for warning in result.warnings)
        assert result.stages["map"]["made"] == 0
        assert_weather(tmp_path)

    write_store(store, np.full(30, 300.0))
    assert not any("is kept" in warning for warning in pipeline.run(job).warnings)
    assert_weather(tmp_path, 300)


def test_a_month_that_was_written_again_with_fewer_days_is_kept_until_it_is_redone(farm, tmp_path):
    job = job_with(farm, tmp_path, write_store(tmp_path / "w.zarr"))
    pipeline.run(job)
    write_store(tmp_path / "w.zarr", np.full(27, 300.0))
    assert "values of temperature_2m" in cli("run", job).output
    assert_weather(tmp_path)
    cli("run", job, "--redo", "cube", "--month", "2023-06")
    assert_weather(tmp_path, 300)


def test_an_edit_of_the_job_may_take_values_away(farm, tmp_path):
    store = write_store(tmp_path / "w.zarr")
    pipeline.run(job_with(farm, tmp_path, store))
    pipeline.run(job_with(farm, tmp_path, store, assets={"temperature_2m": {"nodata": 270}}))
    assert_weather(tmp_path, 285)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", ["t2m/c/", "t2m/c/0/", "tp/c/0/"])
def test_chunks_that_a_server_lacked_for_a_while_reach_the_cube_and_the_maps(farm, tmp_path, hidden):
    write_store(tmp_path / "w.zarr")
    statuses = {hidden: 404}
    asked = []

    def respond(request):
        asked.append(request.path)
        for part, status in statuses.items():
            if part in request.path:
                return Reply(status=status)
        return file_reply(tmp_path / request.path.lstrip("/"), request)

    with serve(respond) as server:
        job = job_with(farm, tmp_path / "mended", f"{server.url}/w.zarr")
        assert any("weather: 2023-06 has" in warning for warning in pipeline.run(job).warnings)
        assert pipeline.run(job).stages["map"]["made"] == 0
        assert why_stale(pipeline.load_job(job)) is None

        statuses = {"tp/c/": 403}
        assert any("stays as it is" in warning and "SAS token" in warning for warning in pipeline.run(job).warnings)

        statuses = {}
        assert not any("weather" in warning for warning in pipeline.run(job).warnings)
        asked.clear()
        assert pipeline.run(job).stages["map"]["made"] == 0
        assert not any("t2m/c/" in path for path in asked)
        pipeline.run(job_with(farm, tmp_path / "fresh", f"{server.url}/w.zarr"))
    assert_weather(tmp_path / "mended")
    xr.testing.assert_equal(embeddings(tmp_path / "mended"), embeddings(tmp_path / "fresh"))


@pytest.mark.parametrize("chunk", ["time/c/0", "lat/c/0"])
def test_a_damaged_axis_is_named(farm, tmp_path, chunk):
    store = write_store(tmp_path / "w.zarr")
    (store / chunk).write_text("<html>Please log in</html>")
    with pytest.raises(pipeline.PrestomapError, match=r"w\.zarr cannot be opened as a Zarr store"):
        pipeline.run(job_with(farm, tmp_path, store))


def test_a_stores_path_may_hold_two_colons(farm, tmp_path):
    store = write_store(tmp_path / "w.zarr").rename(tmp_path / "c::d 100%.zarr")
    pipeline.run(job_with(farm, tmp_path, store))
    assert_weather(tmp_path)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("kind", ["s2", "weather"])
def test_a_refusal_mentions_the_token_and_the_keys(farm, tmp_path, kind, status):
    with serve(lambda request: Reply(status=status)) as server:
        sources = farm.sources(kind)
        sources[kind] = {"zarr" if kind == "weather" else "catalog": f"{server.url}/private.json?sig=hush"}
        job = farm.job(tmp_path, sources=sources, maps={}, embeddings=True, network={"attempts": 1})
        with pytest.raises(pipeline.PrestomapError, match=f"HTTP {status}.*SAS token or keys"):
            pipeline.run(job)
