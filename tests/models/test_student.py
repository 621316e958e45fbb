from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

from prestomap.models.student import Student


def sample(count, seed):
    inputs = np.random.default_rng(seed).standard_normal((count, 6), np.float32)
    odds = np.exp(3 * np.column_stack([np.sin(2 * inputs[:, 0]), inputs[:, 1] * inputs[:, 2], inputs[:, 3]]))
    return inputs, odds / odds.sum(1, keepdims=True)


@pytest.fixture(scope="module")
def student():
    taught = Student.distil("classification", 0, *sample(2000, 0), "float32")
    return taught.calibrated(*sample(10_000, 1), 0.005, "float32")


def test_the_threshold_holds_on_fresh_pixels_and_passes_few_on(student):
    inputs, exact = sample(20_000, 2)
    fast, risk = student(inputs, "float32")
    wrong = fast.argmax(1) != exact.argmax(1)
    assert wrong.mean() > 0.01 > (wrong & (risk <= student.threshold)).mean()
    assert (risk > student.threshold).mean() < 0.3


def test_pixels_unlike_the_sample_are_passed_on(student):
    assert (student(sample(100, 2)[0] + 6, "float32")[1] > student.threshold).all()


def test_the_audits_bound_is_clopper_and_pearsons_and_widens_for_clusters(student):
    trusting, (inputs, exact) = replace(student, threshold=np.inf), sample(3000, 3)
    same = trusting(inputs, "float32")[0].argmax(1) == exact.argmax(1)
    apart = trusting.audit(inputs, exact, np.arange(3000), tuple("abc"), "float32")
    assert apart["lower_bound"] == pytest.approx(binomtest(same.sum(), 3000, alternative="greater").proportion_ci().low)
    assert apart["classes"]["b"]["agreement"] == same[exact.argmax(1) == 1].mean()
    together = trusting.audit(inputs, exact, np.argsort(np.argsort(same)) // 30, tuple("abc"), "float32")
    assert together["lower_bound"] < apart["lower_bound"] - 0.01
