"""Presto on a user's own arrays."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from prestomap.models import ModelError, Predictor, Presto, images_from_arrays, series_from_arrays, series_from_xarray
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.weights import Weights
from prestomap.models.series import CHANNELS
from tests.support.golden import golden_series


@pytest.fixture(scope="module")
def small():
    return Presto(Weights.untrained(config=EncoderConfig(32, 1, 2)), "float32")


def radar(count, seed=0, months=(3, 6, 9)):
    rng = np.random.default_rng(seed)
    level = rng.uniform(-20, -5, count)
    bands = {name: level[:, None] + rng.normal(0, 0.3, (count, 3)) for name in ("VV", "VH")}
    return series_from_arrays(bands, months, rng.random((count, 2))), level


def test_a_dataset_gives_the_authors_embeddings(data):
    series, expected = golden_series(12)
    same = series.months[:, 0] == series.months[0, 0]
    variables = {name: (("time", "point"), series.values[same, :, index].T) for index, name in enumerate(CHANNELS)}
    dataset = xr.Dataset(
        variables | {"landcover": (("point", "time"), series.landcover[same])},
        {
            "time": pd.date_range(f"2020-{series.months[0, 0] + 1}", periods=12, freq="MS"),
            "lat": ("point", series.latlon[same, 0]),
            "lon": ("point", series.latlon[same, 1]),
        },
    )
    np.testing.assert_allclose(
        Presto(precision="float32").embed(series_from_xarray(dataset)), expected[same], atol=1e-4
    )


def test_any_bands_and_any_month_for_each_step():
    series = series_from_arrays({"b4": [[0.1, np.nan], [0.2, 0.3]], "elevation": [5, 7]}, [[12, 3], [1, 1]], (50, 4))
    assert series.months.tolist() == [[11, 2], [0, 0]]
    np.testing.assert_allclose(series.channels(("B04",))[..., 0], [[0.1, np.nan], [0.2, 0.3]])
    assert np.isfinite(series.values).sum() == 3 + 4


@pytest.mark.parametrize(
    ("bands", "months", "message"),
    [
        ({"B04": [[1200]]}, [1], "reflectance, 0 to 1"),
        ({"VV": [[0.05]]}, [1], "dB"),
        ({"temperature_2m": [[12]]}, [1], "in K"),
        ({"red": [[0.1]]}, [1], "no band red"),
        ({"B04": [[0.1]]}, [0], "1 for January"),
        ({"B04": [[0.1, 0.1]]}, [1, 2, 3], r"shape \(1, 2\)"),
    ],
)
def test_wrong_units_names_and_shapes_are_refused(bands, months, message):
    with pytest.raises(ModelError, match=message):
        series_from_arrays(bands, months, (50, 4))


def test_an_image_is_the_mean_and_deviation_of_its_pixels(small):
    pixels = np.random.default_rng(0).uniform(-20, -5, (2, 3, 4, 4))
    alone = small.embed(
        series_from_arrays({"VV": pixels[0, 1].reshape(16, 1), "VH": pixels[1, 1].reshape(16, 1)}, 7, (1, 2))
    )
    pooled = small.embed(images_from_arrays({"VV": pixels[0], "VH": pixels[1]}, 7, (1, 2)))
    np.testing.assert_allclose(pooled[1], np.r_[alone.mean(0), alone.std(0)], atol=1e-5)


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_fine_tuning_learns_and_its_encoder_is_saved_with_it(small, tmp_path, task):
    def labels(level):
        several = np.column_stack([level > -15, level > -10])
        return {"classification": np.where(level > -12, "high", "low"), "multilabel": several}.get(task, level)

    (series, level), (fresh, truth) = radar(500), radar(200, seed=1)
    small.fit(series, labels(level), task, head="finetune", assess=False).save(tmp_path / "head")
    predicted = Predictor.load(tmp_path / "head", small).predict(fresh)
    assert (abs(predicted - truth) < 2.5 if task == "regression" else predicted == labels(truth)).mean() > 0.85


def test_a_head_refuses_other_months_and_another_encoder(small, tmp_path):
    predictor = small.fit(*radar(100), "regression", head="linear", assess=False)
    with pytest.raises(ModelError, match=r"months \[3, 6, 9\]"):
        predictor.predict(radar(5, months=(4, 7, 10))[0])
    predictor.save(tmp_path / "head")
    with pytest.raises(ModelError, match="another encoder"):
        Predictor.load(tmp_path / "head", Presto(Weights.untrained(1, small.weights.config)))


def test_labels_keep_their_type_and_a_sample_without_the_fitted_bands_gets_no_prediction():
    infrared = np.random.default_rng(0).uniform(0, 0.5, (40, 2))
    presto, series = Presto(Weights.untrained()), series_from_arrays({"B08": infrared}, [4, 5], (50, 4))
    predictor = presto.fit(series, (infrared[:, 0] > 0.25) * 7, head="linear")
    other = series_from_arrays({"B08": [[0.45, 0.2], [np.nan, np.nan]], "VV": np.full((2, 2), -9)}, [4, 5], (50, 4))
    assert predictor.predict(other).tolist() == [7, None]
    with pytest.raises(ModelError, match="regression"):
        presto.fit(series, infrared[:, 0])


def weather_and_radar(count=200, seed=0):
    rng = np.random.default_rng(seed)
    level = rng.uniform(-20, -5, count)
    radar = level[:, None] + rng.normal(0, 0.3, (count, 6))
    weather = {"temperature_2m": rng.uniform(270, 290, (count, 6)), "total_precipitation": np.full((count, 6), 0.002)}
    return {"VV": radar, "VH": radar - 6} | weather, level, rng.random((count, 2))


def test_a_head_never_silently_gets_fewer_inputs_than_it_was_fitted_with(small):
    bands, level, latlon = weather_and_radar()
    months = range(1, 7)
    predictor = small.fit(series_from_arrays(bands, months, latlon), level, "regression", head="linear", assess=False)

    def without(name, rows, steps):
        changed = bands[name].copy()
        changed[rows, steps] = np.nan
        return series_from_arrays(bands | {name: changed}, months, latlon)

    with pytest.raises(ModelError, match="lack temperature_2m, total_precipitation, which"):
        predictor.predict(series_from_arrays({name: bands[name] for name in ("VV", "VH")}, months, latlon))
    with pytest.raises(ModelError, match=r"lack VV at the steps \[4, 5, 6\]"):
        predictor.predict(without("VV", slice(None), slice(3, 6))[:1])
    with pytest.warns(UserWarning, match=r"No sample has VV at the steps \[3\]"):
        predictor.predict(without("VV", slice(None), 2))
    assert np.flatnonzero(predictor.predict(without("VV", [3, 7], slice(3, 6))).mask).tolist() == [3, 7]
    assert not np.ma.is_masked(predictor.predict(without("VV", [3, 7], 2)))


def test_what_a_head_never_saw_is_hidden_from_it(small):
    bands, level, latlon = weather_and_radar()
    radar_alone = series_from_arrays({name: bands[name] for name in ("VV", "VH")}, range(1, 7), latlon)
    predictor = small.fit(radar_alone, level, "regression", head="linear", assess=False)
    with_weather = series_from_arrays(bands, range(1, 7), latlon)
    np.testing.assert_allclose(predictor.predict(with_weather), predictor.predict(radar_alone), atol=1e-4)


@pytest.mark.parametrize("other_axes", [("latitude", "longitude"), ("lat", "lon")])
def test_a_dataset_merged_from_two_grids_is_refused(other_axes):
    def grid(name, value, axes, coordinates):
        axes = {"time": pd.date_range("2020-01", periods=2, freq="MS")} | dict.fromkeys(axes, coordinates)
        return xr.Dataset({name: (list(axes), np.full((2, 2, 2), value))}, axes)

    fine = grid("B04", 0.1, ("lat", "lon"), [50.01, 50.02])
    coarse = grid("temperature_2m", 280.0, other_axes, [50.0, 50.1])
    with pytest.raises(ModelError, match="two grids"):
        series_from_xarray(xr.merge([fine, coarse], join="outer"))
    regridded = coarse.sel(dict(zip(other_axes, (fine.lat, fine.lon), strict=True)), method="nearest")
    assert len(series_from_xarray(fine.assign(temperature_2m=regridded.temperature_2m.variable))) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": ["a", "b", np.nan, "a"]}, "blank at sample 2"),
        ({"labels": pd.Series(["a", None, "b", "a"])}, "blank at sample 1"),
        ({"groups": pd.Series(["x", "y", "y", None])}, "blank at sample 3"),
        ({"groups": [1, 2]}, "as many groups, not 2"),
        ({"priors": [0.4, 0.6]}, "a number for each class"),
        ({"priors": {"a": "40%"}}, "a number for each class"),
        ({"areas": [1, 1, 0, 1]}, "each above 0"),
        ({"like": np.zeros((4, 3))}, "must be Series"),
        ({"like": radar(4, months=(1, 2, 3))[0]}, "other months"),
    ],
)
def test_what_fit_cannot_use_is_named(small, changes, message):
    with pytest.raises(ModelError, match=message):
        small.fit(radar(4)[0], **{"labels": list("abab")} | changes)
