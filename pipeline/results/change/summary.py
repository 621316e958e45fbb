"""What a comparison found, as it is returned, printed as JSON and saved. Areas are true hectares."""

from dataclasses import dataclass, field

# Hectares by class before (the rows) and class after (the columns).
HectareMatrix = list[list[float]]


@dataclass(frozen=True)
class MapVersion:
    """`output` is None for the job's own."""

    period: str
    version: str
    output: str | None = None


@dataclass(frozen=True)
class LoneClass:
    """A class that only the map of one `period` has."""

    name: str
    period: str
    hectares: float


@dataclass(frozen=True)
class Coverage:
    """The three areas make up the present region.

    Attributes:
        not_compared_ha: Unmapped in either period.
        not_comparable_ha: Mapped in both, but in either as one of the `lone_classes`.
    """

    compared_ha: float
    not_compared_ha: float
    not_comparable_ha: float = 0
    lone_classes: list[LoneClass] = field(default_factory=list)


@dataclass(frozen=True)
class Transitions:
    """Of two class maps. `confident_change_ha`, `unchanged_ha` and `uncertain_ha` make up the compared land.

    Attributes:
        confidence: The least probability at which a pixel is called changed, or unchanged.
        power: What the maps' probabilities were raised to: below 1 if they proved too sure of themselves.
        disagreement_ha: Where the two maps have different classes, be that change or error. `mapped` is its matrix.
        confident_change_ha: The pixels that are called changed. `confident` is its matrix.
        estimated_change_ha: The sum of each pixel's area times its probability of change. `estimated` is its matrix.
    """

    classes: list[str]
    confidence: float
    power: float
    disagreement_ha: float
    confident_change_ha: float
    estimated_change_ha: float
    unchanged_ha: float
    uncertain_ha: float
    mapped: HectareMatrix
    confident: HectareMatrix
    estimated: HectareMatrix


@dataclass(frozen=True)
class Differences:
    """Of two maps of values. A pixel is up or down if its two 90% intervals do not meet.

    The means are of the later value less the earlier: over all compared land, and over what is up and down, if any.
    """

    up_ha: float
    down_ha: float
    no_clear_change_ha: float
    mean_difference: float
    mean_up: float | None
    mean_down: float | None


@dataclass(frozen=True)
class Change:
    """It has `transitions` for classes, and `differences` for values. `files` are relative to `folder`."""

    map: str
    before: MapVersion
    after: MapVersion
    coverage: Coverage
    transitions: Transitions | None
    differences: Differences | None
    warnings: list[str]
    folder: str
    files: list[str]
