"""The composites of many neighbouring tiles, window after window, so that each block of a scene is fetched once."""

from collections import defaultdict
from collections.abc import Sequence

from prestomap.pipeline.cube.composite import Composite, Made, make_together
from prestomap.pipeline.grid import Tile
from prestomap.stac.blocks import Shelf
from prestomap.stac.errors import ReadError
from prestomap.stac.settings import Network

Outcome = Made | ReadError


def make_in_strips(composites: Sequence[Composite], network: Network, shelf: Shelf) -> dict[Tile, Outcome]:
    """They are of one sensor and month."""
    outcomes: dict[Tile, Outcome] = {}
    for window in _windows(composites):
        outcomes |= _outcomes(window, network, shelf if len(composites) > 1 else None)
    return outcomes


def all_made(outcomes: Sequence[Outcome]) -> list[Made]:
    for outcome in outcomes:
        if isinstance(outcome, ReadError):
            raise outcome
    return [outcome for outcome in outcomes if isinstance(outcome, Made)]


def _windows(composites: Sequence[Composite]) -> list[list[Composite]]:
    """From the north-west on. They are as wide as the sensor's area allows, since a row of blocks is one request."""
    if not composites:
        return []
    tiles = [composite.tile for composite in composites]
    west = min(tile.column for tile in tiles)
    north = max(tile.row for tile in tiles)
    most_tiles = max(1, composites[0].sensor.window_pixels ** 2 // tiles[0].size ** 2)
    across = min(most_tiles, max(tile.column for tile in tiles) - west + 1)
    down = most_tiles // across
    windows = defaultdict(list)
    for tile, composite in zip(tiles, composites, strict=True):
        windows[(north - tile.row) // down, (tile.column - west) // across].append(composite)
    return [windows[place] for place in sorted(windows)]


def _outcomes(composites: Sequence[Composite], network: Network, shelf: Shelf | None) -> dict[Tile, Outcome]:
    """A scene that stays unreadable fails every tile that has it. Trying each alone would only add to the load."""
    try:
        made = make_together(composites, network, shelf)
        return {composite.tile: outcome for composite, outcome in zip(composites, made, strict=True)}
    except ReadError as error:
        others = [composite for composite in composites if error.scene not in (scene.id for scene in composite.scenes)]
        failed: dict[Tile, Outcome] = {composite.tile: error for composite in composites}
        return failed | _outcomes(others, network, shelf) if 0 < len(others) < len(composites) else failed
