"""Walking pixels down a forest's trees, in compiled code."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from prestomap.models.errors import ModelError
from prestomap.models.heads.features import Features
from prestomap.models.simd.code import Code
from prestomap.models.simd.compiler import Function
from prestomap.models.simd.cpus import plain_host
from prestomap.models.simd.values import FLOAT, INDEX, WORD

# Walks that take their steps in turn, so that none waits for memory alone.
_TOGETHER = 8
# These pixels stay in cache while they meet every tree.
_PIXELS_IN_CACHE = 128
_FEATURE, _THRESHOLD, _LEFT = range(3)


@dataclass(frozen=True)
class Splits:
    """The nodes of all trees, numbered through. A leaf is its own child, so a walk that reaches one stays there.

    Attributes:
        nodes: (node, 4): the feature, the threshold's bits, and the children. A pixel goes right if it is above.
    """

    roots: NDArray[np.int32]
    nodes: NDArray[np.int32]
    feature_count: int

    @classmethod
    def of(
        cls,
        roots: NDArray[np.int64],
        children: NDArray[np.int64],
        features: NDArray[np.int32],
        thresholds: Features,
        feature_count: int,
    ) -> "Splits":
        nodes = np.column_stack([features, thresholds.view(np.int32), children]).astype(np.int32, order="C")
        return cls(roots.astype(np.int32), nodes, feature_count)

    def leaves(self, pixels: Features) -> NDArray[np.int32]:
        """(pixel, tree): the leaf that each of (pixel, feature) reaches."""
        if pixels.shape[1] != self.feature_count:
            raise ModelError(f"This forest takes {self.feature_count} features, not {pixels.shape[1]}.")
        leaves = np.empty((len(pixels), len(self.roots)), np.int32)
        sizes = np.array([*leaves.shape, self.feature_count], np.int64)
        _walk()(sizes, self.roots, self.nodes, np.ascontiguousarray(pixels, np.float32), leaves)
        return leaves


@cache
def _walk() -> Function:
    code = Code(plain_host())
    sizes = code.argument(INDEX, 3)
    pixel_count = sizes[0]
    tree_count = sizes[1]
    roots = code.argument(WORD, 0)
    nodes = code.argument(WORD, 0, 4)
    pixels = code.argument(FLOAT, 0, sizes[2])
    leaves = code.argument(WORD, 0, tree_count)
    thresholds = nodes.view(FLOAT, 0, 4)

    for start in code.loop(pixel_count, step=_PIXELS_IN_CACHE):
        for tree in code.loop(tree_count):
            for first in code.loop((start + _PIXELS_IN_CACHE).at_most(pixel_count), start, step=_TOGETHER):
                rows = [(first + place).at_most(pixel_count - 1) for place in range(_TOGETHER)]
                walks = [code.variable(roots[tree].to(INDEX)) for _ in rows]
                arrived = code.variable(code.constant(INDEX, 0))
                for _ in code.while_below(arrived, 1):
                    progress = code.constant(INDEX, 0)
                    for row, walk in zip(rows, walks, strict=True):
                        node = walk.value
                        goes_right = thresholds[node, _THRESHOLD] < pixels[row, nodes[node, _FEATURE].to(INDEX)]
                        walk.value = nodes[node, goes_right.choose(node.like(_LEFT + 1), _LEFT)].to(INDEX)
                        progress += walk.value - node
                    arrived.value = progress.like(1) - progress
                for row, walk in zip(rows, walks, strict=True):
                    leaves[row, tree] = walk.value.to(WORD)
    return Function(code)
