"""Linear models, forests and nearest neighbours as plain arrays: fitted with scikit-learn, stored without pickle."""

import warnings
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from prestomap.models.errors import ModelError
from prestomap.models.heads.features import Features

Task = Literal["classification", "multilabel", "regression"]

# A feature further than this many deviations from the labels' mean counts as this far. One that hardly varied among
# the labels would otherwise decide the whole prediction wherever it does vary.
REACH = 8.0
NEIGHBOURS = 5
TREES = 100
_MOST_LEAVES = 4096


@dataclass(frozen=True)
class Arrays:
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True)
class Scaler(Arrays):
    """Standardises features. A missing one takes the labels' mean."""

    centre: Features
    inverse_scale: Features

    @classmethod
    def of(cls, features: Features) -> "Scaler":
        known = np.isfinite(features)
        count = np.maximum(known.sum(0), 1)
        centre = np.where(known, features, 0).sum(0, dtype=np.float64) / count
        scale = np.sqrt((np.where(known, features - centre, 0) ** 2).sum(0) / count)
        varies = scale > 1e-5 * np.maximum(np.abs(centre), 1)
        return cls(centre.astype(np.float32), (varies / np.where(varies, scale, 1)).astype(np.float32))

    def __call__(self, features: Features) -> Features:
        scaled: Features = features - self.centre
        scaled *= self.inverse_scale
        np.copyto(scaled, 0, where=np.isnan(scaled))
        return scaled.clip(-REACH, REACH, out=scaled)


@dataclass(frozen=True)
class Examples:
    """Standardised (sample, feature) features with (sample, output) targets: one-hot, many-hot or one value."""

    task: Task
    features: Features
    targets: Features
    weights: NDArray[np.float64]

    def take(self, rows: Any, columns: slice = slice(None)) -> "Examples":
        return Examples(self.task, self.features[rows, columns], self.targets[rows], self.weights[rows])


def activate(scores: Features, task: Task) -> Features:
    if task == "regression":
        return scores
    if task == "multilabel":
        return np.asarray((np.tanh(scores / 2) + 1) / 2)
    odds = np.exp(scores - scores.max(1, keepdims=True))
    probabilities: Features = odds / odds.sum(1, keepdims=True)
    return probabilities


@dataclass(frozen=True)
class Linear(Arrays):
    """`weight` is (feature, output)."""

    weight: Features
    bias: Features

    @classmethod
    def fit(cls, data: Examples, penalty: float) -> "Linear":
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression, Ridge

        features = data.features.astype(np.float64)
        if data.task == "regression":
            ridge = Ridge(penalty).fit(features, data.targets[:, 0], data.weights)
            return cls(ridge.coef_[:, None].astype(np.float32), np.array([ridge.intercept_], np.float32))

        def logistic(labels: NDArray[Any], classes: int) -> NDArray[np.float64]:
            """(feature + 1, class). A class without an example has all but no probability."""
            table, seen = np.zeros((features.shape[1] + 1, classes)), np.unique(labels)
            table[-1] = np.where(np.isin(np.arange(classes), seen), 0, -30)
            if len(seen) > 1:
                with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
                    model = LogisticRegression(C=1 / penalty, max_iter=300).fit(features, labels, data.weights)
                # Of two classes, scikit-learn keeps only the second's log odds.
                table[:, seen[-len(model.coef_) :]] = np.vstack([model.coef_.T, model.intercept_])
            return table

        if data.task == "multilabel":
            table = np.hstack([np.diff(logistic(column.astype(int), 2)) for column in data.targets.T])
        else:
            table = logistic(data.targets.argmax(1), data.targets.shape[1])
        return cls(table[:-1].astype(np.float32), table[-1].astype(np.float32))

    def predict(self, features: Features, task: Task) -> Features:
        return activate(features @ self.weight + self.bias, task)


@dataclass(frozen=True)
class Forest(Arrays):
    """Tree after tree. `nodes` is (node, 3): the two children within the tree, -1 at a leaf, and the feature."""

    sizes: NDArray[np.int64]
    nodes: NDArray[np.int32]
    thresholds: NDArray[np.float64]
    values: Features
    importances: Features

    @classmethod
    def fit(cls, data: Examples, trees: int, seed: int = 0, classic: bool = False) -> "Forest":
        """Extremely randomised trees, which are smoother and quicker to fit; or Breiman's `classic` forest.

        On one-hot targets, squared error is the Gini criterion, so one regressor serves every task.
        """
        from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor

        forest = (RandomForestRegressor if classic else ExtraTreesRegressor)(
            trees,
            max_features=(0.1 if classic else 0.2) if data.task == "regression" else "sqrt",
            min_samples_leaf=2,  # In leaves of one sample, class weights would have no effect.
            max_leaf_nodes=_MOST_LEAVES if len(data.targets) > _MOST_LEAVES else None,
            random_state=seed,
        ).fit(data.features, data.targets if data.targets.shape[1] > 1 else data.targets[:, 0], data.weights)
        own = [each.tree_ for each in forest.estimators_]
        return cls(
            np.array([tree.node_count for tree in own]),
            np.vstack(
                [np.column_stack([tree.children_left, tree.children_right, tree.feature]) for tree in own]
            ).astype(np.int32),
            np.concatenate([tree.threshold for tree in own]),
            np.vstack([tree.value[..., 0] for tree in own]).astype(np.float32),
            forest.feature_importances_.astype(np.float32),
        )

    @cached_property
    def _trees(self) -> list[tuple[Any, Features]]:
        """scikit-learn's compiled trees, for their speed. They trust their indices, so those are checked."""
        from sklearn.tree._tree import NODE_DTYPE, Tree

        trees, width = [], len(self.importances)
        parts = (np.split(array, self.sizes.cumsum()[:-1]) for array in (self.nodes, self.thresholds, self.values))
        for nodes, thresholds, values in zip(*parts, strict=True):
            (inner,) = (nodes[:, 0] != -1).nonzero()
            children, feature = nodes[inner, :2], nodes[inner, 2]
            if (
                not len(nodes)
                or ((children <= inner[:, None]) | (children >= len(nodes))).any()
                or ((feature < 0) | (feature >= width)).any()
            ):
                raise ModelError("A tree of this head is damaged. Fit the head again.")
            table = np.zeros(len(nodes), NODE_DTYPE)
            table["left_child"], table["right_child"], table["feature"] = nodes.T
            table["threshold"] = thresholds
            tree = Tree(width, np.ones(1, np.intp), 1)
            tree.__setstate__(
                {"max_depth": 0, "node_count": len(table), "nodes": table, "values": np.zeros((len(table), 1, 1))}
            )
            trees.append((tree, values))
        return trees

    def predict(self, features: Features, task: Task) -> Features:
        total = np.zeros((len(features), self.values.shape[1]), np.float32)
        for start in range(0, len(features), 512):  # So few pixels stay in cache while every tree reads them.
            part = np.ascontiguousarray(features[start : start + 512], np.float32)
            for tree, values in self._trees:
                total[start : start + 512] += values.take(tree.apply(part), axis=0)
        return total / np.float32(len(self.sizes))


@dataclass(frozen=True)
class Neighbours(Arrays):
    """The mean target of the nearest examples, of which at most 5,000 are kept so that mapping stays quick."""

    examples: Features
    targets: Features

    @classmethod
    def fit(cls, data: Examples) -> "Neighbours":
        kept = np.random.default_rng(0).permutation(len(data.targets))[:5000]
        return cls(data.features[kept], data.targets[kept])

    def predict(self, features: Features, task: Task) -> Features:
        count, lengths = min(NEIGHBOURS, len(self.targets)), (self.examples**2).sum(1) / 2
        parts = np.array_split(features, len(features) // 512 + 1)
        nearest = np.vstack([np.argpartition(lengths - part @ self.examples.T, count - 1)[:, :count] for part in parts])
        mean: Features = self.targets[nearest].mean(1)
        return mean


Estimator = Linear | Forest | Neighbours
ESTIMATORS: dict[str, type[Estimator]] = {kind.__name__: kind for kind in (Linear, Forest, Neighbours)}
