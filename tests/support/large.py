"""A small output treated as a continent's is: many blocks, batches of several pieces, and summaries on trust."""

from contextlib import contextmanager

import pytest

from prestomap.pipeline.grid import tiles, tiling
from prestomap.pipeline.runtime import run, task


@contextmanager
def as_if_large():
    """It changes only this process, so it goes with `without_ray`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "SMALL_TILES", 0)
        patch.setattr(tiles, "_MOST_TILES_ACROSS_SHEET", 2)
        patch.setattr(tiling, "_MOST_TILES_ACROSS_BLOCK", 2)
        patch.setattr(task.Batching, "size", lambda batching, pieces_left: min(3, batching.largest))
        yield
