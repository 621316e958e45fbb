"""Probabilities and class shares, on synthetic classes whose true probabilities are known."""

import numpy as np
import pytest
from scipy.special import expit, logit

from prestomap.models import ModelError, Presto, series_from_arrays
from prestomap.models.heads.calibration import Calibration, matched_thresholds
from prestomap.models.heads.decision import decide
from prestomap.models.heads.targets import class_shares
from prestomap.models.presto.config import EncoderConfig
from prestomap.models.presto.weights import Weights

SMALL = Presto(Weights.untrained(config=EncoderConfig(16, 1, 1)))


def draw(count, share, seed, spread=0.2):
    """The rare class lies two deviations from the other. Returns the series, the truth, and its true probability."""
    rng = np.random.default_rng(seed)
    rare = rng.random(count) < share
    score = rng.standard_normal(count) + 2 * rare
    series = series_from_arrays({"B08": 0.3 + 0.04 * score[:, None]}, [7], rng.uniform(50, 50 + spread, (count, 2)))
    return series, np.where(rare, "rare", "other"), expit(logit(share) + 2 * score - 2)


@pytest.mark.parametrize(("head", "spread"), [("auto", 0.2), ("linear", 0.2), ("knn", 0.2), ("linear", 0)])
def test_a_rare_class_that_overlaps_another_keeps_its_share(head, spread):
    """With no spread, the labels lie in one block and cannot be validated."""
    series, labels, _ = draw(3000, 0.03, 0, spread)
    fresh, _, chance = draw(20_000, 0.03, 1, spread)
    predictor = SMALL.fit(series, labels, head=head, assess=False)
    share = (labels == "rare").mean()
    assert predictor.outputs(fresh)[:, 1].mean() == pytest.approx(share, rel=0.2)
    assert (predictor.predict(fresh) == "rare").mean() == pytest.approx(share, rel=0.3)
    assert ((predictor.outputs(fresh)[:, 1] - chance) ** 2).mean() < 0.5 * chance.var()


@pytest.mark.parametrize("stated", ["priors", "areas"])
def test_labels_that_were_collected_half_and_half_give_the_stated_shares(stated):
    series, labels, _ = draw(1500, 0.5, 0)
    ways = {"priors": {"rare": 0.1}, "areas": np.where(labels == "rare", 1, 9)}
    predictor = SMALL.fit(series, labels, head="linear", **{stated: ways[stated]})
    fresh, truth, chance = draw(20_000, 0.1, 1)
    assert (predictor.predict(fresh) == "rare").mean() == pytest.approx(0.1, rel=0.2)
    assert abs(predictor.outputs(fresh)[:, 1] - chance).mean() < 0.02
    accuracy = predictor.head.card.accuracy
    # Unweighted, half and half, it would be about 0.78.
    assert accuracy.scores.accuracy == pytest.approx((predictor.predict(fresh) == truth).mean(), abs=0.025)
    rare = accuracy.scores.classes["rare"]
    assert [rare.true_share, rare.mean_probability, rare.predicted_share] == pytest.approx([0.1] * 3, abs=0.015)


def test_equal_priors_find_a_rare_class_as_often_as_a_common_one():
    series, labels, _ = draw(3000, 0.05, 0)
    fresh, truth, _ = draw(20_000, 0.5, 1)
    right = SMALL.fit(series, labels, head="linear", priors="equal", assess=False).predict(fresh) == truth
    assert right[truth == "rare"].mean() == pytest.approx(right[truth == "other"].mean(), abs=0.08)


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_calibration_undoes_overconfidence_and_a_wrong_prior_and_thresholds_keep_the_share(task):
    rng = np.random.default_rng(0)
    chance = rng.uniform(0.05, 0.45, 20_000)
    happened = rng.random(20_000) < chance
    claimed = expit(2 * logit(chance) + 1.5)
    outputs = np.column_stack([1 - claimed, claimed]).astype(np.float32)
    targets = np.column_stack([~happened, happened]).astype(np.float32)
    calibrated = Calibration.fit(task, outputs, targets, np.ones(20_000), np.zeros(2))(outputs, task)
    np.testing.assert_allclose(calibrated[:, 1], chance, atol=0.03)
    thresholds = matched_thresholds(task, calibrated, targets, np.ones(20_000))
    assert decide(task, calibrated, thresholds)[:, 1].mean() == pytest.approx(0.25, abs=0.04)


def test_classes_that_the_priors_do_not_name_share_the_rest():
    labelled = np.array([5.0, 1, 3])
    np.testing.assert_allclose(class_shares({"a": 0.2}, tuple("abc"), labelled), [0.2, 0.2, 0.6])
    np.testing.assert_allclose(class_shares({"a": 20, "b": 30, "c": 150}, tuple("abc"), labelled), [0.1, 0.15, 0.75])
    for priors, message in [({"a": 0.4, "b": 0.6}, "nothing for c"), ({"d": 0.1}, "names d"), ("flat", "Use labels")]:
        with pytest.raises(ModelError, match=message):
            class_shares(priors, tuple("abc"), labelled)
