"""Heads on an encoder of the user's own, on none, and on variables that Presto does not know."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from prestomap.models import Encoder, ModelError, NoEncoder, Predictor, Presto, fit_head, gaps, series_from_arrays
from prestomap.models.heads.features import series_features
from prestomap.models.heads.portions import Batch
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.weights import Weights
from prestomap.models.series import Images, Series

MONTHS = (3, 4, 5, 6)
QUICK = {"head": "linear", "assess": False}


class MeanOfExtra(Encoder):
    """It reads every step that it is given, and counts its pixels."""

    width = 1

    def __init__(self):
        self.pixels = 0

    def fingerprint(self):
        return "mean of thermal"

    def embed(self, series):
        self.pixels += len(series)
        return np.nanmean(series.extra["thermal"], axis=1, keepdims=True)


def samples(count=200, seed=0):
    """Series, and two values that only the radar and only the extra variable show."""
    rng = np.random.default_rng(seed)
    level = rng.uniform(-20, -5, count)
    heat = rng.uniform(0, 10, count)
    bands = {"VV": level[:, None] + rng.normal(0, 0.1, (count, 4)), "temperature_2m": np.full((count, 4), 280)}
    thermal = heat[:, None] + rng.normal(0, 0.1, (count, 4))
    return series_from_arrays(bands, MONTHS, rng.random((count, 2)), extra={"thermal": thermal}), level, heat


@pytest.fixture(scope="module")
def presto():
    return Presto(Weights.untrained(config=EncoderConfig(16, 1, 1)), "float32")


def test_a_head_learns_from_any_encoder_and_is_tied_to_it(presto, tmp_path):
    series, _, heat = samples()
    fresh, _, fresh_heat = samples(seed=1)
    encoder = MeanOfExtra()
    head = fit_head(encoder, series, heat, "regression", features="embedding", **QUICK)
    Predictor(encoder, head).save(tmp_path / "head")
    np.testing.assert_allclose(Predictor.load(tmp_path / "head", encoder).predict(fresh), fresh_heat, atol=0.5)
    assert head.card.encoder == "mean of thermal"
    assert encoder.on("bfloat16", "cuda") is encoder
    with pytest.raises(ModelError, match="another encoder"):
        Predictor.load(tmp_path / "head", presto)
    with pytest.raises(ModelError, match="fitted on an encoder"):
        Predictor.load(tmp_path / "head")


def test_an_encoder_is_shown_only_the_steps_that_its_head_learnt_from():
    series, _, heat = samples()
    series.values[:, 2:] = np.nan
    predictor = Predictor(MeanOfExtra(), fit_head(MeanOfExtra(), series, heat, "regression", **QUICK))
    hot_later = replace(series, extra={"thermal": series.extra["thermal"] + np.float32([0, 0, 50, 50])})
    np.testing.assert_allclose(predictor.predict(hot_later), heat, atol=0.5)


def test_a_batch_keeps_the_embeddings_of_two_encoders_apart(presto):
    series, *_ = samples(5)
    batch = Batch(series)
    encoder = MeanOfExtra()
    shapes = [batch.embeddings(each).shape for each in (presto, encoder, NoEncoder(), encoder)]
    assert shapes == [(5, 16), (5, 1), (5, 0), (5, 1)]
    assert encoder.pixels == 5


def test_a_head_on_the_series_never_runs_an_encoder_and_loads_with_any(presto, tmp_path):
    series, level, _ = samples()
    fresh, fresh_level, _ = samples(seed=1)
    encoder = MeanOfExtra()
    head = fit_head(encoder, series, level, "regression", features="series", head="linear")
    Predictor(encoder, head).save(tmp_path / "head")
    for other in (encoder, presto, None):
        np.testing.assert_allclose(Predictor.load(tmp_path / "head", other).predict(fresh), fresh_level, atol=0.5)
    assert encoder.pixels == 0
    assert (head.needs_encoder, head.card.encoder, head.card.features) == (False, None, "series")
    assert head.card.accuracy.scores.r2 > 0.99


def test_a_head_without_an_encoder_does_not_miss_the_weather():
    series, level, _ = samples()
    predictor = Predictor(NoEncoder(), fit_head(NoEncoder(), series, level, "regression", **QUICK))
    radar = series_from_arrays({"VV": series.channels(("VV",))[..., 0]}, MONTHS, series.latlon, series.extra)
    np.testing.assert_array_equal(predictor.predict(radar), predictor.predict(series))


def test_images_need_no_encoder_either():
    series, level, _ = samples(240)
    order = np.argsort(level)
    images = Images(series[order], pixels=4)
    is_bright = np.arange(60) >= 30
    head = fit_head(NoEncoder(), images, is_bright * 1, **QUICK)
    assert (Predictor(NoEncoder(), head).predict(images) == is_bright).mean() > 0.9


@pytest.mark.parametrize(
    ("encoder", "settings", "message"),
    [
        (MeanOfExtra(), {"head": "finetune"}, "only with Presto, and the encoder is MeanOfExtra"),
        (MeanOfExtra(), {"head": "finetune", "features": "series"}, "Leave one out"),
        (NoEncoder(), {"features": "embedding"}, "needs an encoder"),
        (NoEncoder(), {"features": "raw"}, "Use one of auto, embedding, both, series"),
        (NoEncoder(), {"head": "svm"}, "Use one of auto, linear, forest, knn, finetune"),
        (type("Wide", (MeanOfExtra,), {"width": 3})(), {}, r"gave the shape \(20, 1\). It must give \(20, 3\)"),
    ],
)
def test_what_an_encoder_cannot_do_is_named(encoder, settings, message):
    series, level, _ = samples(20)
    with pytest.raises(ModelError, match=message):
        fit_head(encoder, series, level, "regression", **settings)


def test_presto_is_pickled_without_its_network(presto):
    series, *_ = samples(5)
    embeddings = presto.embed(series)
    content = pickle.dumps(presto)
    assert b"torch" not in content
    np.testing.assert_array_equal(pickle.loads(content).embed(series), embeddings)
    assert presto.on("bfloat16", "cpu").precision == "bfloat16"
    assert presto.precision == "float32"


def test_extra_variables_follow_todays_features_by_name_with_their_gaps_bridged():
    extra = {"b": [[1, np.nan, 3, np.nan]], "a": [[5, 6, 7, 8]]}
    plain = series_from_arrays({"VV": [[-9, -8, -7, -6]]}, MONTHS, (50, 4))
    extended = series_from_arrays({"VV": [[-9, -8, -7, -6]]}, MONTHS, (50, 4), extra)
    np.testing.assert_array_equal(series_features(extended)[0], [*series_features(plain)[0], 5, 6, 7, 8, 1, 2, 3, 3])


def test_extra_variables_survive_slicing_joining_and_views():
    series, *_ = samples(6)
    thermal = series.extra["thermal"]
    joined = Series.concatenate([series[4:], series[np.array([0])]])
    np.testing.assert_array_equal(joined.extra["thermal"], thermal[[4, 5, 0]])
    nothing_in_three_steps = np.zeros((len(gaps.INPUTS), 3, 1), bool)
    np.testing.assert_array_equal(gaps.keep_only(series, nothing_in_three_steps).extra["thermal"], thermal[:, :3])
    with pytest.raises(ModelError, match="different extra variables"):
        Series.concatenate([series, replace(series, extra={})])
    with pytest.raises(ModelError, match=r"thermal has shape \(6, 2\)"):
        replace(series, extra={"thermal": thermal[:, :2]})


def test_a_head_on_presto_learns_from_extra_variables_and_refuses_others(presto, tmp_path):
    series, _, heat = samples()
    fresh, _, fresh_heat = samples(seed=1)
    presto.fit(series, heat, "regression", **QUICK).save(tmp_path / "head")
    predictor = Predictor.load(tmp_path / "head", presto)
    np.testing.assert_allclose(predictor.predict(fresh), fresh_heat, atol=0.5)
    for extra in ({}, {"lidar": fresh.extra["thermal"]}):
        with pytest.raises(ModelError, match=r"extra variables \['thermal'\]"):
            predictor.predict(replace(fresh, extra=extra))
