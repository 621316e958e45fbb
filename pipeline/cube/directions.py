"""Radar looks different from ascending and descending passes, so each fixed 100 km square keeps to one direction.

Only where that never passes does the other take its place. Either way, each pixel has one direction for all months.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.grid import Block, Index, Tile, Zone
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output
from prestomap.stac import footprint
from prestomap.stac.raster import PixelGrid
from prestomap.stac.scene import Frozen, Scene
from prestomap.stac.settings import Source

_SQUARE_METRES = 100_000

# A square's column and row.
Square = tuple[int, int]
_OTHER = {"ascending": "descending", "descending": "ascending"}
# A smaller share of a square is taken for a crack between two footprints.
_SMALLEST_HOLE = 0.005
_MARGIN_DEGREES = 0.001


class Choice(NamedTuple):
    """A square's direction, and any area of longitude and latitude in which the other is used."""

    direction: str
    hole: shapely.Geometry | None = None

    @property
    def in_use(self) -> tuple[str, ...]:
        return (self.direction,) if self.hole is None else (self.direction, _OTHER[self.direction])


# Of each square that has chosen, by its name.
Directions = Mapping[str, Choice]


class SavedDirections(Frozen):
    """Each square's direction, and any hole as WKB."""

    squares: dict[str, str]
    holes: dict[str, str] = {}  # noqa: RUF012  (pydantic copies it)

    @classmethod
    def of(cls, directions: Directions) -> "SavedDirections":
        holes = {name: choice.hole.wkb_hex for name, choice in directions.items() if choice.hole is not None}
        return cls(squares={name: choice.direction for name, choice in directions.items()}, holes=holes)

    def choices(self) -> dict[str, Choice]:
        """Squares without a hole share their choices, which makes a continent's quick to send."""
        with_holes = {name: Choice(self.squares[name], shapely.from_wkb(text)) for name, text in self.holes.items()}
        return {name: with_holes.get(name) or _without_hole(direction) for name, direction in self.squares.items()}


@cache
def _without_hole(direction: str) -> Choice:
    return Choice(direction)


def square_name(zone: Zone, square: Square) -> str:
    return f"{zone.name}/{square[0]}_{square[1]}"


def squares_in(bounds: footprint.Box) -> Iterator[Square]:
    """Those that a box of a zone's metres overlaps."""
    left, bottom, right, top = [edge / _SQUARE_METRES for edge in bounds]
    return product(range(math.floor(left), math.ceil(right)), range(math.floor(bottom), math.ceil(top)))


def directions_in(directions: Directions, zone: Zone, bounds: footprint.Box) -> dict[Square, Choice]:
    """Without the holes that lie elsewhere."""
    choices = {}
    for square in squares_in(bounds):
        choice = directions.get(square_name(zone, square))
        if choice:
            is_near = choice.hole is not None and choice.hole.intersects(zone.degrees(*bounds))
            choices[square] = choice if is_near else Choice(choice.direction)
    return choices


def described(choices: Mapping[Square, Choice], tile: Tile) -> list[tuple[object, ...]]:
    """For the fingerprint of a tile."""
    parts: list[tuple[object, ...]] = []
    for square, (direction, hole) in sorted(choices.items()):
        parts.append((square, direction))
        if hole is not None:
            in_tile = hole.intersection(tile.zone.degrees(*tile.bounds)).normalize()
            parts.append((square, shapely.to_wkt(in_tile, rounding_precision=6)))
    return parts


def of_block(directions: Directions, block: Block) -> dict[str, Choice]:
    squares = (square_name(block.extent.zone, square) for square in squares_in(block.extent.bounds))
    return {name: directions[name] for name in squares if name in directions}


def area_of_squares(block: Block, part: shapely.Geometry) -> shapely.Geometry:
    """`part` is the region in the block's zone."""
    return shapely.union_all([_area(block.extent.zone, square, part) for square in squares_in(block.extent.bounds)])


def _area(zone: Zone, square: Square, part: shapely.Geometry) -> shapely.Geometry:
    """The region within a square, near enough, in longitude and latitude."""
    left = square[0] * _SQUARE_METRES
    bottom = square[1] * _SQUARE_METRES
    whole = zone.degrees(left, bottom, left + _SQUARE_METRES, bottom + _SQUARE_METRES)
    return footprint.polygonal(part.intersection(whole))


def usual_direction(directions: Directions) -> str | None:
    return max(sorted(_OTHER), key=[choice.direction for choice in directions.values()].count) if directions else None


def chosen_in(
    block: Block,
    part: shapely.Geometry,
    source: Source,
    scenes: Sequence[Scene],
    ever: Sequence[Scene],
    earlier: Directions,
    preferred: Mapping[str, str],
    usual: str | None,
) -> dict[str, Choice]:
    """The choices of a block's squares, from the period's `scenes` and those of every month that was `ever` searched.

    A square keeps its `earlier` direction, unless another is `preferred` for it, or is `usual`.
    """
    zone = block.extent.zone
    fixed = source.sensor.fixed_direction(source)
    directions = dict(earlier)
    for square in squares_in(block.extent.bounds):
        name = square_name(zone, square)
        area = _area(zone, square, part)
        wanted = preferred.get(name, usual)
        if name not in directions or wanted not in (None, directions[name].direction):
            direction = fixed or wanted or source.sensor.better_direction(scenes, area)
            if direction is None:
                continue
            directions[name] = Choice(direction)
        if not fixed:
            directions[name] = _with_hole(directions[name], area, ever)
    return directions


def remember_directions(output: Output, source: Source, directions: Directions) -> None:
    if directions != saved_directions(output, source):
        output.write_json(names.DIRECTIONS, {"source": _asked(source), **SavedDirections.of(directions).model_dump()})


def areas_by_direction(
    directions: Directions, block: Block, part: shapely.Geometry
) -> Iterator[tuple[shapely.Geometry, str | None]]:
    """A block's region in parts, each with the direction that is used there, if there is one."""
    zone = block.extent.zone
    for square in squares_in(block.extent.bounds):
        area = footprint.polygonal(_area(zone, square, part).intersection(block.region))
        choice = directions.get(square_name(zone, square))
        if choice is None or choice.hole is None:
            yield area, choice.direction if choice else None
        else:
            yield area.difference(choice.hole), choice.direction
            yield area.intersection(choice.hole), _OTHER[choice.direction]


def _asked(source: Source) -> str:
    return fingerprint((source.collection, source.sensor.fixed_direction(source) or "auto"))


def saved_directions(output: Output, source: Source) -> dict[str, Choice]:
    saved = output.read_json(names.DIRECTIONS) or {}
    return SavedDirections.model_validate(saved).choices() if saved.get("source") == _asked(source) else {}


def _with_hole(choice: Choice, area: shapely.Geometry, scenes: Sequence[Scene]) -> Choice:
    """A hole never shrinks, so no pixel changes its direction when later scenes reach a little further."""

    def covered_by(direction: str | None) -> shapely.Geometry:
        footprints = np.array([scene.footprint for scene in scenes if scene.direction == direction], object)
        return shapely.union_all(footprints[shapely.intersects(footprints, area)])

    covered = covered_by(choice.direction)
    earlier = shapely.Polygon() if choice.hole is None else choice.hole
    fillable = area.difference(covered).difference(earlier).intersection(covered_by(_OTHER.get(choice.direction)))
    if fillable.area <= _SMALLEST_HOLE * area.area:
        return choice
    hole = area.buffer(_MARGIN_DEGREES, join_style="mitre").difference(covered)
    return Choice(choice.direction, footprint.polygonal(hole.union(earlier)))


def direction_masks(choices: Mapping[Square, Choice], grid: PixelGrid) -> dict[str, NDArray[np.bool_]]:
    """For each direction, the (y, x) pixels that use it."""
    masks: dict[str, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(grid.shape, bool))
    for (column, row), (direction, hole) in choices.items():
        in_square = np.outer(grid.y // _SQUARE_METRES == row, grid.x // _SQUARE_METRES == column)
        if hole is not None:
            in_hole = in_square & grid.within(hole)
            masks[_OTHER[direction]] |= in_hole
            in_square &= ~in_hole
        masks[direction] |= in_square
    return dict(masks)


def is_descending(directions: Directions, zone: Zone, east: Index, north: Index) -> NDArray[np.bool_]:
    """(pixel,), by where each one's centre is."""
    columns = ((east + 0.5) * zone.metres // _SQUARE_METRES).astype(int)
    rows = ((north + 0.5) * zone.metres // _SQUARE_METRES).astype(int)
    descending = np.zeros(len(east), bool)
    for column, row in product(range(columns.min(), columns.max() + 1), range(rows.min(), rows.max() + 1)):
        choice = directions.get(square_name(zone, (column, row)))
        if choice:
            in_square = (columns == column) & (rows == row)
            descending[in_square] = choice.direction == "descending"
            if choice.hole is not None:
                descending[in_square] ^= shapely.intersects_xy(
                    choice.hole, *zone.lonlat(east[in_square], north[in_square])
                )
    return descending
