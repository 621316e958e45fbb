from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest

from prestomap.models.card import Audit, ClassAgreement
from prestomap.models.fast import audit, tuning
from prestomap.models.fast.student import Examples, Guess, Student
from prestomap.models.fast.tuning import Checked, Promise

CLASSES = ("a", "b", "c", "rare")
PROMISE = Promise(0.99, 10_000, 0.05)


def sample(count, seed):
    """About one pixel in 700 is of the rare class."""
    inputs = np.random.default_rng(seed).standard_normal((count, 6), np.float32)
    rare = 1.5 - 3 * ((inputs[:, 3:] - [-1, 1.5, 1.5]) ** 2).sum(1) ** 0.5
    common = [np.sin(2 * inputs[:, 0]), inputs[:, 1] * inputs[:, 2], inputs[:, 3]]
    odds = np.exp(3 * np.column_stack([*common, rare])).astype(np.float32)
    return inputs, odds / odds.sum(1, keepdims=True)


def checked(student, count, seed):
    inputs, exact = sample(count, seed)
    return Checked(student(inputs, "float32"), exact, np.ones(count), np.arange(count))


def classes_of(student, pixels):
    """The exact model's, and the fast map's."""
    exact = pixels.exact.argmax(1)
    return exact, np.where(student.passes_on(pixels.guess), exact, pixels.guess.outputs.argmax(1))


@pytest.fixture(scope="module")
def trusting():
    return Student.distil("classification", 0, Examples(*sample(20_000, 0)), "float32", steps=1200)


@pytest.fixture(scope="module")
def student(trusting):
    held_out = checked(trusting, 10_000, 1)
    return audit.audited(tuning.with_strata(trusting, held_out.guess.outputs, PROMISE), held_out, CLASSES, PROMISE)


def test_every_class_keeps_its_pixels_and_few_are_passed_on(trusting, student):
    fresh = checked(student, 300_000, 2)
    exact, alone = classes_of(trusting, fresh)
    _, fast = classes_of(student, fresh)
    assert 0.0005 < (exact == 3).mean() < 0.003
    assert (alone == exact)[exact == 3].mean() < 0.9
    for code in range(4):
        assert (fast == exact)[exact == code].mean() >= 0.99
        assert (fast == code).sum() == pytest.approx((exact == code).sum(), rel=0.01)
    assert student.passes_on(fresh.guess).mean() < 0.3


def test_a_student_survives_its_file(student):
    fresh = checked(student, 1000, 2)
    loaded = Student.from_bytes(student.to_bytes(), "student")
    assert (loaded.passes_on(fresh.guess) == student.passes_on(fresh.guess)).all()


def test_pixels_unlike_the_sample_are_passed_on(trusting):
    assert trusting.passes_on(trusting(sample(100, 2)[0] + 6, "float32")).all()


def test_the_audits_bound_is_clopper_and_pearsons_and_widens_for_clusters(trusting):
    pixels = checked(trusting, 3000, 3)
    exact, fast = classes_of(trusting, pixels)
    same = exact == fast
    apart = audit.audit(trusting, pixels, CLASSES, PROMISE)
    bounds = 1 + (np.bincount(exact) >= 1000).sum()
    expected = binomtest(same.sum(), 3000, alternative="greater").proportion_ci(1 - 0.05 / bounds).low
    assert apart.lower_bound == pytest.approx(expected)
    assert apart.classes["b"].agreement == pytest.approx(same[exact == 1].mean())
    clustered = replace(pixels, clusters=np.argsort(np.argsort(same)) // 30)
    assert 1 - audit.audit(trusting, clustered, CLASSES, PROMISE).lower_bound > 2 * (1 - apart.lower_bound)


def test_a_stratified_audit_sees_the_loss_of_a_rare_class_that_overall_agreement_hides(student):
    """Passing nothing on, the student is right overall and loses much of the rare class."""
    careless = replace(student.with_arrays(bands=student.bands * 0), threshold=1e30)
    pool = checked(careless, 160_000, 4)
    density = tuning.densities(careless, pool.guess).clip(max=16)
    drawn = np.random.default_rng(0).random(len(pool)) * 16 < density
    guess = type(pool.guess)(*(part[drawn] for part in pool.guess))
    stratified = Checked(guess, pool.exact[drawn], 1 / density[drawn], pool.clusters[drawn])
    found = audit.audit(careless, stratified, CLASSES, PROMISE)

    exact, fast = classes_of(careless, pool)
    assert found.agreement == pytest.approx((exact == fast).mean(), abs=0.005)
    assert found.classes["rare"].pixels > 0.8 * (exact == 3).sum()
    assert found.classes["rare"].agreement == pytest.approx((exact == fast)[exact == 3].mean(), abs=0.1)
    assert found.agreement > 0.97 > 0.9 > found.classes["rare"].agreement
    assert not found.classes["rare"].judged
    assert not found.rare_classes_hold
    mended = tuning.tightened(careless, stratified, PROMISE)
    assert audit.audit(mended, stratified, CLASSES, PROMISE).rare_classes_hold


def test_a_class_that_the_sample_can_judge_must_hold_by_itself():
    overall = Audit(target=0.99, lower_bound=0.995)
    assert not overall.replace(classes={"a": ClassAgreement(judged=True, lower_bound=0.98)}).holds
    assert overall.replace(classes={"a": ClassAgreement(judged=False, lower_bound=0.5)}).holds


def noisy(count, seed):
    """Three classes whose exact probabilities are calibrated, the true class, and a guess that is a little off."""
    rng = np.random.default_rng(seed)
    scores = 2 * rng.standard_normal((count, 3))
    exact = softmax(scores, axis=1).astype(np.float32)
    guessed = softmax(scores + 0.25 * rng.standard_normal((count, 3)), axis=1).astype(np.float32)
    truth = (rng.random((count, 1)) > exact.cumsum(1)).sum(1)
    risk = -np.diff(np.sort(guessed)[:, -2:])[:, 0]
    return Checked(Guess(guessed, risk, np.ones(count, np.float32)), exact, np.ones(count), np.arange(count)), truth


UNTIGHTENED = Student("classification", 0, {"thresholds": np.full(3, 1 / 3, np.float32)})


def test_limits_that_an_audit_sets_on_its_own_sample_hold_on_other_pixels_and_spend_most_of_the_allowance():
    land, _ = noisy(200_000, 0)
    worst_classes = []
    overall = []
    for seed in range(1, 41):
        student = audit.audited(UNTIGHTENED, noisy(30_000, seed)[0], CLASSES[:3], PROMISE)
        assert student.audit.holds
        exact, fast = classes_of(student, land)
        worst_classes.append(min((fast == exact)[exact == code].mean() for code in range(3)))
        overall.append((fast == exact).mean())
    assert (np.array(worst_classes) < 0.99).sum() <= 2
    assert np.mean(overall) < 0.994


def test_a_student_whose_audit_still_holds_is_left_as_it_is():
    pixels, _ = noisy(30_000, 1)
    student = audit.audited(UNTIGHTENED, pixels, CLASSES[:3], PROMISE)
    assert audit.audited(student, pixels, CLASSES[:3], PROMISE).fingerprint() == student.fingerprint()


def test_the_expected_loss_of_accuracy_is_the_real_one_and_far_below_the_disagreement():
    pixels, truth = noisy(1_000_000, 2)
    found = audit.audit(UNTIGHTENED, pixels, CLASSES[:3], PROMISE)
    exact, fast = classes_of(UNTIGHTENED, pixels)
    assert found.accuracy_loss == pytest.approx((exact == truth).mean() - (fast == truth).mean(), abs=5e-4)
    assert 0.002 < found.accuracy_loss < (1 - found.agreement) / 5
