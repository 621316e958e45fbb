"""Pieces of a window that are small enough to hold the probabilities of hundreds of classes."""

from prestomap.pipeline.grid import Box, Tile

_SIDE_PIXELS = 512


def squares_of(window: Tile) -> list[Box]:
    return [window.box.overlap(square) or square for square in window.box.squares(_SIDE_PIXELS)]
