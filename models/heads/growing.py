"""Grow a forest's trees with scikit-learn.

They are the trees that its forests would grow from the same seed. Those spend longer on checking each tree's settings
than on growing it from a few hundred labels.
"""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prestomap.models.heads.estimators import Examples

LEAF = -1
_MOST_LEAVES = 4096


class Leaves(NamedTuple):
    """The values that are not zero, node by node: how many each node has, their outputs, and they themselves."""

    counts: NDArray[np.intp]
    outputs: NDArray[np.intp]
    values: NDArray[np.float32]

    @classmethod
    def of(cls, values: NDArray[Any], left_children: NDArray[Any]) -> "Leaves":
        """From (node, output) values. Those of inner nodes are dropped."""
        is_kept = (values != 0) & (left_children == LEAF)[:, None]
        return cls(is_kept.sum(1), is_kept.nonzero()[1], values[is_kept].astype(np.float32))


def grown(data: Examples, trees: int, seed: int, classic: bool) -> Iterator[tuple[Any, Leaves]]:
    """One tree at a time, since scikit-learn holds every output at every node."""
    import sklearn

    features = np.asfortranarray(data.features, np.float32)
    is_classification = data.task == "classification"
    targets = data.targets.argmax(1) if is_classification else data.targets
    for tree_seed in np.random.RandomState(seed).randint(np.iinfo(np.int32).max, size=trees):
        weights = _bootstrap(data.weights, tree_seed) if classic else data.weights
        model = _unfitted(data, tree_seed, classic)
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            tree = model.fit(features, targets, weights, check_input=False).tree_
        leaves = Leaves.of(tree.value.reshape(tree.node_count, -1), tree.children_left)
        yield tree, leaves._replace(outputs=model.classes_[leaves.outputs]) if is_classification else leaves


def _bootstrap(weights: NDArray[np.float64], seed: int) -> NDArray[np.float64]:
    """How often each example is drawn."""
    drawn = np.random.RandomState(seed).choice(len(weights), len(weights), p=weights / weights.sum())
    return np.bincount(drawn, minlength=len(weights)).astype(np.float64)


def _unfitted(data: Examples, seed: int, classic: bool) -> Any:
    from sklearn import tree

    if data.task == "classification":
        kind = tree.DecisionTreeClassifier if classic else tree.ExtraTreeClassifier
    else:
        kind = tree.DecisionTreeRegressor if classic else tree.ExtraTreeRegressor
    share_of_features = 0.1 if classic else 0.2
    return kind(
        max_features=share_of_features if data.task == "regression" else "sqrt",
        min_samples_leaf=2,  # In leaves of one sample, class weights would have no effect.
        max_leaf_nodes=_MOST_LEAVES if len(data.targets) > _MOST_LEAVES else None,
        random_state=seed,
    )
