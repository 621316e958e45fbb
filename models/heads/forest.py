"""A forest as plain arrays: grown with scikit-learn, and stored and walked without it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from prestomap.models.errors import ModelError
from prestomap.models.heads.estimators import ArrayRecord, Examples, Task
from prestomap.models.heads.features import Features
from prestomap.models.heads.growing import LEAF, Leaves, grown
from prestomap.models.heads.walking import Splits

TREES = 100
_PIXELS_AT_ONCE = 4096


def leaf_arrays(of_trees: Sequence[Leaves], outputs: int) -> dict[str, NDArray[Any]]:
    """A `Forest`'s fields for its values."""
    counts, value_outputs, values = (np.concatenate(parts) for parts in zip(*of_trees, strict=True))
    return {
        "outputs": np.array([outputs]),
        "value_starts": np.append(0, counts.cumsum()).astype(np.int32),
        "value_outputs": value_outputs.astype(np.int32),
        "leaf_values": values,
    }


@dataclass(frozen=True)
class Forest(ArrayRecord):
    """Tree after tree. `nodes` is (node, 3): the two children within the tree, -1 at a leaf, and the feature.

    Most leaves have one or two classes, so their values are the rows of a sparse (node, output) matrix.
    """

    sizes: NDArray[np.int64]
    nodes: NDArray[np.int32]
    thresholds: NDArray[np.float64]
    importances: Features
    outputs: NDArray[np.int64]
    value_starts: NDArray[np.int32]
    value_outputs: NDArray[np.int32]
    leaf_values: Features

    @classmethod
    def fit(cls, data: Examples, trees: int, seed: int = 0, classic: bool = False) -> "Forest":
        """Extremely randomised trees, which are smoother and quicker to fit; or Breiman's `classic` forest."""
        nodes = []
        thresholds = []
        values = []
        importances = np.zeros(data.features.shape[1])
        for tree, tree_values in grown(data, trees, seed, classic):
            nodes.append(np.column_stack([tree.children_left, tree.children_right, tree.feature]).astype(np.int32))
            thresholds.append(tree.threshold.copy())
            values.append(tree_values)
            importances += tree.compute_feature_importances()
        return cls(
            sizes=np.array([len(of_tree) for of_tree in nodes]),
            nodes=np.vstack(nodes),
            thresholds=np.concatenate(thresholds),
            importances=(importances / (importances.sum() or 1)).astype(np.float32),
            **leaf_arrays(values, data.targets.shape[1]),
        )

    def predict(self, features: Features, task: Task) -> Features:
        trees = len(self.sizes)
        total = np.empty((len(features), self._values.shape[1]), np.float32)
        for start in range(0, len(features), _PIXELS_AT_ONCE):
            leaves = self._splits.leaves(features[start : start + _PIXELS_AT_ONCE])
            rows = np.arange(0, leaves.size + 1, trees, dtype=np.int32)
            reached = sparse.csr_array(
                (np.ones(leaves.size, np.float32), leaves.ravel(), rows), (len(leaves), len(self.nodes))
            )
            total[start : start + _PIXELS_AT_ONCE] = (reached @ self._values).toarray()
        total /= trees
        return total

    @cached_property
    def _values(self) -> sparse.csr_array:
        try:
            shape = (len(self.nodes), int(self.outputs[0]))
            values = sparse.csr_array((self.leaf_values, self.value_outputs, self.value_starts), shape)
            values.check_format()
        except ValueError:
            raise _damaged() from None
        return values

    @cached_property
    def _splits(self) -> Splits:
        self._check()
        roots = self.sizes.cumsum() - self.sizes
        is_leaf = self.nodes[:, 0] == LEAF
        children = self.nodes[:, :2] + roots.repeat(self.sizes)[:, None]
        children[is_leaf] = np.flatnonzero(is_leaf)[:, None]
        # Rounded down, a threshold divides float32 features just as it does in float64.
        thresholds = self.thresholds.astype(np.float32)
        rounded_up = thresholds > self.thresholds
        thresholds[rounded_up] = np.nextafter(thresholds[rounded_up], np.float32(-np.inf))
        return Splits.of(roots, children, np.where(is_leaf, 0, self.nodes[:, 2]), thresholds, len(self.importances))

    def _check(self) -> None:
        """Every child must come after its parent in the same tree, or a walk might never end."""
        if (self.sizes < 1).any() or not self.sizes.sum() == len(self.nodes) == len(self.thresholds):
            raise _damaged()
        first_of_tree = (self.sizes.cumsum() - self.sizes).repeat(self.sizes)
        parents = np.flatnonzero(self.nodes[:, 0] != LEAF)
        children = self.nodes[parents, :2]
        features = self.nodes[parents, 2]
        is_before_parent = children <= (parents - first_of_tree[parents])[:, None]
        if (is_before_parent | (children >= self.sizes.repeat(self.sizes)[parents, None])).any():
            raise _damaged()
        if ((features < 0) | (features >= len(self.importances))).any():
            raise _damaged()


def _damaged() -> ModelError:
    return ModelError("A tree of this head is damaged. Fit the head again.")
