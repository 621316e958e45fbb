"""A head learns from what it will be given. The series are synthetic."""

from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prestomap.models import ModelError, Predictor, Presto, gaps, series_from_arrays
from prestomap.models.gap_plan import GapPlan
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.weights import Weights
from prestomap.models.series import CHANNELS, Series

SMALL = Presto(Weights.untrained(config=EncoderConfig(16, 1, 1)))
LATE = slice(5, 8)
OPTICAL, RADAR = [CHANNELS.index("B08")], [CHANNELS.index("VV"), CHANNELS.index("VH")]


def crops(count, seed):
    """The two crops differ a little early on, and much at the end of the season, in the other direction."""
    rng = np.random.default_rng(seed)
    crop = rng.integers(2, size=count)
    shape = np.where(np.arange(8) < 5, 1.0, -6.0) * (crop[:, None] - 0.5)
    infrared, radar = shape + rng.standard_normal((2, count, 8))
    bands = {"B08": 0.3 + 0.02 * infrared, "VV": radar - 12, "VH": radar - 18}
    return series_from_arrays(bands, range(1, 9), rng.uniform(50, 51, (count, 2))), crop


def without(series, steps, channels=OPTICAL + RADAR, pixels=slice(None)):
    values = series.values.copy()
    for channel in channels:
        values[pixels, steps, channel] = np.nan
    return replace(series, values=values)


def fit(series, labels, like, **settings):
    return SMALL.fit(series, labels, head="linear", like=like, **settings)


@given(st.lists(st.sampled_from(["seen", "missing", "hidden"]), min_size=1, max_size=24))
def test_a_long_gap_is_three_steps_or_half_of_them_or_the_last_two(steps):
    shown = [index for index, step in enumerate(steps) if step != "hidden"]
    expected = np.zeros(len(steps), bool)
    for step, run in groupby(shown, steps.__getitem__):
        run = list(run)
        long = len(run) >= 3 or 2 * len(run) >= len(shown) or (len(run) == 2 and run[-1] == shown[-1])
        expected[run] = step == "missing" and long
    found = gaps.long_gaps((np.array(steps) == "seen")[None, :, None], (np.array(steps) != "hidden")[None])
    assert found[0, :, 0].tolist() == expected.tolist()


@given(st.integers(0, 999), st.floats(0, 0.6), st.floats(0, 0.6))
def test_labels_become_about_as_cloudy_as_the_map_and_each_keeps_an_observation(seed, of_labels, of_map):
    rng = np.random.default_rng(seed)

    def cloudy(share):
        infrared = np.where(rng.random((2000, 8)) < share, np.nan, 0.3)
        return series_from_arrays({"B08": infrared}, range(1, 9), (50, 4))

    labelled = cloudy(of_labels)
    part = GapPlan.of(gaps.observed(labelled), gaps.observed(cloudy(of_map))).parts[0]
    thinned = np.isnan(part.examples(labelled, 0)[0].channels(("B08",)))
    assert max(of_labels, of_map - 0.25) - 0.02 < thinned.mean() < max(of_labels, of_map) + 0.02
    assert thinned.all(1).sum() == np.isnan(labelled.channels(("B08",))).all(1).sum()


@pytest.mark.parametrize("lacking", ["map", "labels"])
def test_a_season_that_one_side_lacks_the_end_of_is_just_a_shorter_season(lacking):
    (labelled, labels), (fresh, _) = crops(400, 0), crops(2000, 1)

    def first_five(series):
        return Series(series.values[:, :5], series.landcover[:, :5], series.months[:, :5], series.latlon)

    short = fit(first_five(labelled), labels, None)
    mapped = without(fresh, LATE) if lacking == "map" else fresh
    whole = fit(without(labelled, LATE) if lacking == "labels" else labelled, labels, mapped)
    np.testing.assert_allclose(whole.outputs(mapped), short.outputs(first_five(fresh)), atol=1e-4)
    assert whole.head.card.accuracy.scores.accuracy == short.head.card.accuracy.scores.accuracy


def test_a_source_that_stops_mid_season_is_done_without():
    (labelled, labels), (fresh, truth) = crops(400, 0), crops(2000, 1)
    mapped = without(fresh, slice(3, 8), RADAR)
    predictor = fit(labelled, labels, mapped)
    assert (predictor.predict(mapped) == truth).mean() > 0.99
    np.testing.assert_allclose(predictor.outputs(fresh), predictor.outputs(mapped), atol=1e-4)


def test_a_part_of_the_map_with_a_long_gap_gets_its_own_head_and_its_share_of_the_score(tmp_path):
    (labelled, labels), (fresh, truth) = crops(600, 0), crops(4000, 1)
    west = np.arange(4000) < 2400
    mapped = without(fresh, LATE, pixels=west)
    fit(labelled, labels, mapped).save(tmp_path / "head")
    predictor = Predictor.load(tmp_path / "head", SMALL)
    right = predictor.predict(mapped) == truth
    # Ten independent values that are one deviation apart can be told apart 94.3% of the time.
    assert right[west].mean() > 0.91
    assert right[~west].mean() > 0.995
    low, high = predictor.head.card.accuracy.intervals.accuracy
    assert low < right.mean() < high < 0.99
    np.testing.assert_allclose(predictor.outputs(mapped[:1]), predictor.outputs(mapped)[:1], atol=1e-4)


def test_months_that_the_labels_of_one_class_lack_are_hidden():
    (labelled, labels), (fresh, truth) = crops(600, 0), crops(2000, 1)
    predictor = fit(without(labelled, LATE, pixels=labels == 1), labels, fresh, assess=False)
    assert 0.91 < (predictor.predict(fresh) == truth).mean() < 0.96


def test_labels_and_a_map_without_a_month_in_common_are_refused():
    series, labels = crops(100, 0)
    with pytest.raises(ModelError, match="no observed month in common"):
        fit(without(series, LATE), labels, without(series, slice(5)))
