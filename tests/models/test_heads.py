from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from prestomap.models.errors import ModelError
from prestomap.models.heads.blocks import Blocks
from prestomap.models.heads.conclusion import conclude
from prestomap.models.heads.estimators import Examples, Linear
from prestomap.models.heads.forest import Forest, leaf_arrays
from prestomap.models.heads.growing import Leaves
from prestomap.models.heads.head import Head
from prestomap.models.heads.scores import intervals, scores
from prestomap.models.heads.selection import learn
from prestomap.models.heads.training import TrainingSet


def fit_head(*arguments, **settings):
    return conclude([learn(*arguments, **settings)])


def problem(task, count=300, seed=0, signal="embedding"):
    """Targets that follow from two features of the embedding, or of the series."""
    rng = np.random.default_rng(seed)
    embeddings, series = rng.standard_normal((2, count, 4), np.float32)
    cause = (embeddings if signal == "embedding" else series)[:, :2]
    targets = {
        "binary": np.eye(2)[(cause[:, 0] > 0) * 1],
        "classification": np.eye(3)[np.column_stack([cause, np.zeros(count)]).argmax(1)],
        "multilabel": cause > 0,
        "regression": cause @ [[3], [1]] + 10 + 0.3 * rng.standard_normal((count, 1)),
    }[task].astype(np.float32)
    classes = () if task == "regression" else tuple("abc"[: targets.shape[1]])
    task = task.replace("binary", "classification")
    return TrainingSet(task, classes, embeddings, series, targets, Blocks.of(rng.random((count, 2))))


@pytest.mark.parametrize("kind", ["linear", "forest", "knn"])
@pytest.mark.parametrize("task", ["binary", "classification", "multilabel", "regression"])
def test_each_head_learns_each_task_and_survives_its_file(task, kind):
    head, fresh = fit_head(problem(task), kind, "embedding", assess=False), problem(task, seed=1)
    predicted = head.predict(fresh.embeddings, fresh.series_features)
    assert scores(fresh.task, predicted, fresh.targets).to_json()["r2" if task == "regression" else "accuracy"] > (
        0.6 if kind == "forest" else 0.75
    )
    reloaded = Head.from_bytes(head.to_bytes(), "head")
    np.testing.assert_array_equal(reloaded.predict(fresh.embeddings, fresh.series_features), predicted)


def test_the_default_takes_the_series_where_the_embedding_lacks_the_answer():
    card = fit_head(problem("binary", signal="series")).card
    assert card.features == "both"
    assert card.accuracy.scores.accuracy > 0.9
    assert card.accuracy.raw_band_forest.accuracy > 0.9


def test_pixels_of_fields_with_arbitrary_labels_validate_at_chance():
    rng, field = np.random.default_rng(0), np.arange(60).repeat(8)
    features = (rng.standard_normal((60, 8))[field] + 0.01 * rng.standard_normal((480, 8))).astype(np.float32)
    targets, blocks = np.eye(2, dtype=np.float32)[field % 2], Blocks.of(rng.random((480, 2)), field)
    head = fit_head(
        TrainingSet("classification", ("a", "b"), features[:, :4], features[:, 4:], targets, blocks), "forest"
    )
    assert (head.predict(features[:, :4], features[:, 4:]).argmax(1) == field % 2).all()
    assert head.card.accuracy.scores.accuracy < 0.68


def test_too_few_blocks_give_a_statement_and_no_number():
    close = TrainingSet(
        **vars(problem("binary")) | {"blocks": Blocks.of(np.random.default_rng(0).random((300, 2)) / 500)}
    )
    card = fit_head(close).card
    assert card.accuracy is None
    assert "only 4 blocks" in card.why_no_accuracy


@given(st.integers(0, 999), st.sampled_from([0.05, 3, 60]))
def test_no_fold_is_empty_and_none_splits_a_group(seed, degrees):
    rng = np.random.default_rng(seed)
    groups = rng.integers(80, size=400)
    folds = Blocks.of(rng.random((400, 2)) * degrees, groups).folds(rng.integers(3, size=400), seed)
    assert set(folds) == set(range(5))
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))


def test_a_stored_forest_predicts_as_scikit_learn_does_and_a_damaged_one_is_refused():
    data, fresh = problem("regression"), problem("regression", seed=1).embeddings
    forest = Forest.fit(Examples("regression", data.embeddings, data.targets, np.ones(300)), 10)
    theirs = ExtraTreesRegressor(10, max_features=0.2, min_samples_leaf=2, random_state=0)
    expected = theirs.fit(data.embeddings, data.targets[:, 0]).predict(fresh)
    np.testing.assert_allclose(forest.predict(fresh, "regression")[:, 0], expected, rtol=1e-5)
    with pytest.raises(ModelError, match="damaged"):
        Forest(**forest.arrays() | {"nodes": forest.nodes * 1000}).predict(fresh, "regression")


def test_a_feature_just_above_a_threshold_goes_right_though_they_are_equal_in_float32():
    feature = np.float32(0.1)
    threshold = np.float64(feature) - 1e-12
    nodes = np.array([[1, 2, 0], [-1, -1, -2], [-1, -1, -2]], np.int32)
    stump = Forest(
        np.array([3]),
        nodes,
        np.array([threshold, -2, -2]),
        np.ones(1),
        **leaf_arrays([Leaves.of(np.array([[0], [1], [2]]), nodes[:, 0])], 1),
    )
    assert stump.predict(np.float32([[np.nextafter(feature, np.float32(0))], [feature]]), "regression").tolist() == [
        [1],
        [2],
    ]


def test_scores_are_weighted_and_a_class_that_is_never_true_or_predicted_counts_for_nothing():
    truth = np.eye(4)[[0, 0, 1, 2]]
    predicted = np.eye(4)[[0, 1, 1, 1]]
    result = scores("classification", predicted, truth, tuple("abcd"), weights=np.array([3, 1, 2, 2]))
    by_class = [(of_class.precision, of_class.recall, of_class.f1) for of_class in result.classes.values()]
    assert by_class == [
        (1, 3 / 4, pytest.approx(6 / 7)),
        (2 / 5, 1, pytest.approx(4 / 7)),
        (None, 0, 0),
        (None, None, 0),
    ]
    assert (result.accuracy, result.macro_f1, result.weighted_f1) == pytest.approx((5 / 8, 10 / 21, 4 / 7))
    assert result.confusion == ((1, 1, 0, 0), (0, 1, 0, 0), (0, 1, 0, 0), (0, 0, 0, 0))


def test_a_multi_label_task_of_one_class_is_scored_on_its_presence():
    result = scores("multilabel", np.float32([[1], [1], [0], [0], [0]]), np.float32([[1], [0], [1], [1], [0]]), ("a",))
    assert (result.classes["a"].precision, result.classes["a"].recall, result.accuracy) == pytest.approx(
        (1 / 2, 1 / 3, 2 / 5)
    )


def test_conformal_intervals_cover_nine_fresh_samples_in_ten():
    head, fresh = fit_head(problem("regression", 1500), "linear"), problem("regression", 5000, seed=1)
    low, high = head.interval(head.predict(fresh.embeddings, fresh.series_features)[:, 0])
    assert ((low <= fresh.targets[:, 0]) & (fresh.targets[:, 0] <= high)).mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("kind", ["linear", "auto"])
def test_far_from_its_labels_a_regression_stays_within_their_range(kind):
    training = problem("regression")
    head = fit_head(training, kind, assess=False)
    far = np.random.default_rng(0).choice([-8, 8], (200, 4)).astype(np.float32)
    predicted = Head.from_bytes(head.to_bytes(), "head").predict(far, far)
    assert training.targets.min() <= predicted.min() < predicted.max() <= training.targets.max()


def fields_of(counts, seed=0):
    """Fields of 20 pixels, far apart. Each class has its own feature."""
    rng = np.random.default_rng(seed)
    classes = np.arange(len(counts)).repeat(counts).repeat(20)
    field = np.arange(sum(counts)).repeat(20)
    targets = np.eye(len(counts), dtype=np.float32)[classes]
    features = (4 * targets + rng.normal(0, 0.5, targets.shape)).astype(np.float32)
    blocks = Blocks.of(rng.random((sum(counts), 2))[field], field)
    return TrainingSet("classification", tuple("abcd"[: len(counts)]), features, features, targets, blocks)


def test_a_class_with_one_field_is_mapped_but_neither_scored_nor_held_against_the_others():
    head = fit_head(fields_of([8, 8, 1, 1]), "linear")
    accuracy = head.card.accuracy
    assert accuracy.not_validated == ("c", "d")
    assert (accuracy.fields, accuracy.samples) == (16, 320)
    assert accuracy.scores.classes["c"].f1 is None
    assert min(accuracy.scores.accuracy, accuracy.scores.macro_f1) > 0.98
    fresh = fields_of([1, 1, 1, 1], seed=1)
    probabilities = head.predict(fresh.embeddings, fresh.series_features)
    assert (head.decide(probabilities) == fresh.targets).all()
    assert probabilities.max(1).mean() > 0.9


def test_sixteen_flawless_fields_do_not_prove_a_flawless_map():
    low, high = fit_head(fields_of([8, 8]), "linear").card.accuracy.intervals.accuracy
    assert (low, high) == pytest.approx(binomtest(16, 16).proportion_ci())


def test_one_class_in_several_places_is_not_enough_for_an_accuracy():
    assert "Fewer than two classes" in fit_head(fields_of([20, 1]), "linear").card.why_no_accuracy


def test_intervals_hold_the_truth_when_whole_blocks_go_wrong_together():
    rng = np.random.default_rng(0)
    block = np.arange(30).repeat(40)
    covered = []
    for _ in range(300):
        right = rng.random(1200) < rng.beta(2, 0.5, 30)[block]  # Its mean is 0.8.
        predicted = np.column_stack([right, ~right])
        low, high = intervals("classification", predicted, np.eye(2)[[0] * 1200], np.ones(1200), block, 1200).accuracy
        covered.append(low <= 0.8 <= high)
    assert 0.91 < np.mean(covered) < 0.98


def test_a_multi_label_class_with_one_field_is_not_held_against_the_others_either():
    head = fit_head(replace(fields_of([8, 8, 1]), task="multilabel"), "linear")
    assert head.card.accuracy.not_validated == ("c",)
    assert head.card.accuracy.scores.accuracy > 0.98
    fresh = fields_of([1, 1, 1], seed=1)
    assert (head.decide(head.predict(fresh.embeddings, fresh.series_features)) == fresh.targets).mean() > 0.98


def test_a_forest_of_250_classes_is_small_and_predicts_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 250, 1500)
    features = (rng.standard_normal((250, 20))[labels] + rng.standard_normal((1500, 20))).astype(np.float32)
    forest = Forest.fit(Examples("classification", features, np.eye(250, dtype=np.float32)[labels], np.ones(1500)), 20)
    theirs = ExtraTreesClassifier(20, min_samples_leaf=2, random_state=0).fit(features, labels)
    found = forest.predict(features + 0.1, "classification")
    np.testing.assert_allclose(found[:, theirs.classes_], theirs.predict_proba(features + 0.1), atol=1e-6)
    assert not found[:, 0].any()
    assert sum(array.nbytes for array in forest.arrays().values()) < 50 * len(forest.nodes)
    with pytest.raises(ModelError, match="damaged"):
        Forest(**forest.arrays() | {"value_outputs": forest.value_outputs + 1}).predict(features, "classification")


@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize("penalty", [1, 100])
def test_a_linear_head_is_scikit_learns_logistic_regression(classes, penalty):
    rng = np.random.default_rng(0)
    features = (rng.standard_normal((300, 6)) @ rng.standard_normal((6, 40)) + rng.random((300, 40))).astype(np.float32)
    labels = (features[:, :classes] + rng.standard_normal((300, classes))).argmax(1)
    weights = rng.uniform(0.2, 2, 300)
    targets = np.eye(classes + 1, dtype=np.float32)[labels]
    found = Linear.fit(Examples("classification", features, targets, weights), penalty).predict(
        features, "classification"
    )
    theirs = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-9).fit(
        np.float64(features), labels, weights
    )
    np.testing.assert_allclose(found[:, :-1], theirs.predict_proba(features), atol=0.01)
    assert found[:, -1].max() < 1e-9


def test_the_baseline_is_scikit_learns_random_forest():
    data = problem("classification")
    weights = np.random.default_rng(0).uniform(0.2, 2, 300)
    forest = Forest.fit(Examples("classification", data.embeddings, data.targets, weights), 10, classic=True)
    theirs = RandomForestClassifier(10, min_samples_leaf=2, random_state=0)
    expected = theirs.fit(data.embeddings, data.targets.argmax(1), weights).predict_proba(data.embeddings + 0.1)
    np.testing.assert_allclose(forest.predict(data.embeddings + 0.1, "classification"), expected, atol=1e-6)
