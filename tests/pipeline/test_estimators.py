import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prestomap.pipeline.assessment.estimators import allocate, class_estimates, value_estimates
from prestomap.pipeline.demo.landscape import NAMES, Landscape


def test_the_example_of_olofsson_et_al():
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    found = class_estimates(counts, np.array([200_000, 150_000, 3_200_000, 6_450_000]) * 0.09, "abcd")
    areas = [(round(each["estimate"]), round(each["ci95"])) for each in found["area_ha"].values()]
    assert areas == [(21_158, 6_158), (11_686, 3_756), (285_770, 15_510), (581_386, 16_282)]
    assert round(found["overall_accuracy"]["estimate"], 3) == 0.947
    assert [round(each["estimate"], 2) for each in found["users_accuracy"].values()] == [0.88, 0.73, 0.93, 0.96]
    assert [round(each["estimate"], 2) for each in found["producers_accuracy"].values()] == [0.75, 0.85, 0.93, 0.96]


def test_intervals_cover_a_known_truth_about_95_times_in_100():
    land, rng, covered, means = Landscape((200, 200)), np.random.default_rng(0), [], []
    truth, mapped = land.cover.ravel(), np.roll(land.cover, (2, 2), (0, 1)).ravel()
    strata, areas = [np.flatnonzero(mapped == code) for code in range(8)], np.bincount(truth, minlength=8)
    pixels, tonnes = np.bincount(mapped, minlength=8), land.biomass.ravel()
    guess = 0.8 * np.roll(tonnes, 2)
    for _ in range(500):
        drawn = [rng.choice(own, size, replace=False) for own, size in zip(strata, allocate(500, pixels), strict=True)]
        found = class_estimates(np.array([np.bincount(truth[own], minlength=8) for own in drawn]), pixels, NAMES)
        covered += [
            abs(each["estimate"] - area) <= each["ci95"]
            for each, area in zip(found["area_ha"].values(), areas, strict=True)
        ]
        own = rng.choice(len(tonnes), 200)
        mean = value_estimates(guess[own], tonnes[own], guess.mean(), 1)["mean"]
        means.append(abs(mean["estimate"] - tonnes.mean()) <= mean["ci95"])
    print(np.mean(covered), np.mean(means))
    assert 0.93 < np.mean(covered) < 0.98
    assert 0.92 < np.mean(means) < 0.98


def test_no_interval_is_empty_and_a_class_without_a_point_widens_all_by_its_area():
    found = class_estimates(np.array([[50, 0], [0, 0]]), np.array([900.0, 100.0]), "ab")
    assert found["area_ha"]["a"] == {"estimate": 900, "ci95": pytest.approx(100 + 1.96 * 900 / 50)}
    assert found["users_accuracy"]["b"] is None


@given(st.lists(st.sampled_from([0, 1, 30, 5000, 10**11]), min_size=1, max_size=12), st.integers(24, 5000))
def test_a_sample_has_its_size_and_misses_no_class(pixels, size):
    points = allocate(size, np.array(pixels))
    assert points.sum() == min(size, sum(pixels))
    assert ((np.minimum(2, pixels) <= points) & (points <= pixels)).all()
