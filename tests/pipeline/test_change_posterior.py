"""The estimate of change, on simulated probabilities that are calibrated by construction."""

import numpy as np
import pytest
from scipy.special import softmax

from prestomap.pipeline.results.change.posterior import JointPrior


def simulate(seed, share, classes=6, places=30_000, separation=2.4, repeated=0, boldness=1):
    """Both years' (place, class) probabilities, and which places changed. The defaults give maps about 85% right.

    `repeated` is the share of the noise that a place has in both years. Only a `boldness` of 1 is calibrated.
    """
    rng = np.random.default_rng(seed)
    before = rng.integers(classes, size=places)
    changed = rng.random(places) < share
    after = np.where(changed, (before + rng.integers(1, classes, places)) % classes, before)
    lasting_noise = repeated**0.5 * rng.standard_normal((places, classes))

    def probabilities(truth):
        noise = lasting_noise + (1 - repeated) ** 0.5 * rng.standard_normal((places, classes))
        seen = separation * np.eye(classes)[truth] + noise
        return softmax(boldness * separation * seen, axis=1).round(4).astype(np.float32)

    return probabilities(before), probabilities(after), changed


def posterior(before, after, shared=None):
    return JointPrior.fit(before, after, shared or before.shape[1]).posterior(before, after, np.ones(len(before)))


@pytest.mark.parametrize("share", [0, 0.03, 0.1, 0.7])
def test_the_changed_share_is_found_where_the_maps_disagree_on_far_more(share):
    before, after, changed = simulate(11, share)
    disagree = before.argmax(1) != after.argmax(1)
    found = posterior(before, after)
    assert disagree[~changed].mean() > 0.2
    assert found.changed.mean() == pytest.approx(changed.mean(), rel=0.1, abs=0.003)
    assert found.hectares.trace() == pytest.approx((1 - found.changed).sum(), rel=1e-3)


def test_the_probability_of_change_means_what_it_says():
    before, after, changed = simulate(12, 0.2)
    probability = posterior(before, after).changed
    for low in np.arange(0, 1, 0.2):
        band = (probability >= low) & (probability < low + 0.2)
        assert changed[band].mean() == pytest.approx(probability[band].mean(), abs=0.05)


def test_the_errors_of_maps_that_are_too_sure_do_not_pass_for_change():
    before, after, _ = simulate(14, 0, places=10_000, boldness=2)
    assert posterior(before, after).changed.mean() < 0.01


@pytest.mark.parametrize("share", [0, 0.1])
def test_a_renamed_class_adds_no_change_to_the_others(share):
    before, after, _ = simulate(15, share)
    renamed = posterior(before, after, shared=5).hectares
    changes = renamed.sum() - renamed.trace()
    # Of the 30 transitions, all equally likely, 20 are among the other five classes.
    assert changes / len(before) == pytest.approx(share * 20 / 30, abs=0.005)


def test_certain_maps_give_their_own_cross_table():
    before = np.eye(3, dtype=np.float32)[[0] * 700 + [1] * 300]
    after = np.eye(3, dtype=np.float32)[[0] * 500 + [2] * 200 + [1] * 300]
    np.testing.assert_allclose(posterior(before, after).hectares, [[500, 0, 200], [0, 300, 0], [0, 0, 0]], atol=1)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.1])
def test_250_classes_are_not_too_many(share):
    before, after, changed = simulate(13, share, classes=250, places=40_000, separation=3.9)
    found = posterior(before, after).changed.mean()
    print(f"changed {changed.mean():.2%}, estimated {found:.2%}")
    assert found == pytest.approx(changed.mean(), abs=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("errors", "lowest", "highest"),
    [
        ({}, 0.09, 0.11),
        ({"places": 2_000}, 0.09, 0.11),
        ({"repeated": 0.5}, 0.03, 0.1),
        ({"boldness": 1.5}, 0.085, 0.115),
        ({"boldness": 0.8}, 0.03, 0.1),
    ],
    ids=["pixels", "fields", "repeated", "too sure", "too unsure"],
)
def test_the_estimate_leans_only_where_its_assumptions_fail(errors, lowest, highest):
    """With -s it prints the figures of docs/change.md. A field is one place, as all its pixels have the same error."""
    for share in (0, 0.1):
        maps = [simulate(seed, share, **errors)[:2] for seed in range(200, 210)]
        disagreement = np.mean([before.argmax(1) != after.argmax(1) for before, after in maps])
        probabilities = np.array([posterior(before, after).changed for before, after in maps])
        estimates = probabilities.mean(1)
        print(
            f"\n{errors}, changed {share:.0%}: disagree {disagreement:.1%}, estimated {estimates.mean():.1%} "
            f"({estimates.min():.1%} to {estimates.max():.1%}), confident {(probabilities >= 0.8).mean():.1%}"
        )
    assert lowest < estimates.mean() < highest
