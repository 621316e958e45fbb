"""Every key of the job file. `docs/job-file.md` describes them for users."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    field_validator,
    model_validator,
)

from prestomap.stac.bands import Kind
from prestomap.stac.months import Month
from prestomap.stac.settings import (
    LandcoverSource,
    Network,
    OpticalSource,
    RadarSource,
    Section,
    Source,
    TerrainSource,
    WeatherSource,
)

UTM_LATITUDES = (-80, 84)
OBJECT_STORES = ("s3", "gs", "az")
_MONTH_SPELLINGS = ("%Y-%m", "%Y/%m", "%Y.%m", "%m/%Y", "%m-%Y", "%m.%Y", "%b %Y", "%B %Y", "%Y-%m-%d", "%Y/%m/%d")
_FIRST_YEAR = 1940
# What maps.zarr holds besides the user's maps.
_RESERVED_NAMES = ("x", "y", "time", "spatial_ref", "feature", "embedding", "embedding_scale", "observed_months")


def _month(value: object) -> Month:
    for spelling in _MONTH_SPELLINGS:
        try:
            moment = datetime.strptime(str(value).strip(), spelling).replace(tzinfo=UTC)
        except ValueError:
            continue
        if moment.day != 1:
            raise ValueError(f"periods are whole calendar months; write {Month.of(moment)}")
        if moment.year < _FIRST_YEAR or moment > datetime.now(UTC):
            raise ValueError(f"there is no data for that month; choose one from {_FIRST_YEAR} to the present")
        return Month.of(moment)
    raise ValueError("this is not a month; write it as YYYY-MM, such as 2021-03")


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


MonthField = Annotated[Month, PlainValidator(_month), PlainSerializer(str)]
AnyCase = BeforeValidator(_lower)
Text = Annotated[str, Field(min_length=1)]


class VectorFile(Section):
    """What may have to be said about a vector file: which layer, and its CRS if it does not say."""

    layer: str | None = None
    crs: str | None = None


class Region(VectorFile):
    bbox: tuple[float, float, float, float] | None = None
    file: Text | None = None

    @field_validator("bbox", mode="before")
    @classmethod
    def _four_numbers(cls, value: Any) -> Any:
        value = value.split(",") if isinstance(value, str) else value
        if isinstance(value, list | tuple) and len(value) != 4:
            raise ValueError("give four numbers with decimal points: [west, south, east, north]")
        return value

    @field_validator("bbox")
    @classmethod
    def _possible(cls, box: tuple[float, float, float, float] | None) -> tuple[float, float, float, float] | None:
        if box is None:
            return None
        west, south, east, north = box
        order = "the order is west, south, east, north, in degrees"
        if max(abs(west), abs(east)) > 180 or max(abs(south), abs(north)) > 90:
            raise ValueError(f"longitudes end at 180 and latitudes at 90; {order}")
        if south >= north:
            raise ValueError(f"south ({south}) must be less than north ({north}); {order}")
        # West beyond east means across the antimeridian, but only a box that starts and ends near it can mean that.
        if west == east or (west > east and not (west > 90 and east < -90)):
            raise ValueError(f"west ({west}) must be less than east ({east}); {order}")
        return box

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if (self.bbox is None) == (self.file is None):
            raise ValueError("give either `bbox: [west, south, east, north]` or `file: PATH`")
        if self.bbox and (self.crs or self.layer):
            raise ValueError("`crs` and `layer` describe a `file`; a `bbox` is always in degrees")
        return self


class Period(Section):
    start: MonthField
    months: int = Field(default=12, ge=1, le=24)

    @property
    def each_month(self) -> tuple[Month, ...]:
        return self.start.onwards(self.months)

    def __str__(self) -> str:
        return f"{self.start}_{self.each_month[-1]}"


class Sources(Section):
    s2: OpticalSource | None = OpticalSource()
    s1: RadarSource | None = RadarSource()
    weather: WeatherSource | None = WeatherSource()
    dem: TerrainSource | None = TerrainSource()
    landcover: LandcoverSource | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _switched(cls, value: Any) -> Any:
        word = str(value).lower()
        return {} if word in ("true", "yes", "on") else None if word in ("false", "no", "off", "none") else value

    @model_validator(mode="after")
    def _any(self) -> Self:
        if not self.active():
            raise ValueError("every source is null, which leaves nothing to map from")
        return self

    def active(self) -> dict[Kind, Source]:
        return {source.kind: source for _, source in self if source is not None}


class Model(Section):
    weights: Text = "presto"


class Map(VectorFile):
    task: Annotated[Literal["classification", "regression"], AnyCase]
    labels: Text
    column: Text
    classes: dict[str, Text | None] = {}

    @model_validator(mode="after")
    def _values_stay_numbers(self) -> Self:
        if self.task == "regression" and any(self.classes.values()):
            raise ValueError("in a regression, `classes` can only ignore values, as in `classes: {-9999: null}`")
        return self


class GridSettings(Section):
    tile: int = Field(default=512, ge=8, le=2048)


class Inference(Section):
    mode: Annotated[Literal["exact"], AnyCase] = "exact"
    precision: Annotated[Literal["auto", "float32", "bfloat16"], AnyCase] = "auto"


class Compute(Section):
    address: Text | None = None
    workers: int | None = Field(default=None, ge=1)


class Job(Section):
    """A validated job file. Relative paths in it start at `base`."""

    region: Region
    period: Period
    sources: Sources = Sources()
    model: Model = Model()
    maps: dict[str, Map] = {}
    embeddings: bool = False
    grid: GridSettings = GridSettings()
    inference: Inference = Inference()
    compute: Compute = Compute()
    network: Network = Network()
    output: Text

    _base: Path = PrivateAttr(default_factory=Path.cwd)

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, value: Any) -> Any:
        """A section whose lines are all commented out reads as null, and means its defaults."""
        if not isinstance(value, dict):
            return value
        return {key: entry for key, entry in value.items() if entry is not None or key not in cls.model_fields}

    @field_validator("maps")
    @classmethod
    def _storable_names(cls, maps: dict[str, Map]) -> dict[str, Map]:
        taken = set(_RESERVED_NAMES)
        for name in maps:
            if not re.fullmatch(r"[^\W_][\w-]{0,63}", name):
                raise ValueError(f"`{name}` cannot name a map; use up to 64 letters, digits, `_` and `-`")
            if (own := {f"{name.lower()}{suffix}" for suffix in ("", "_probability", "_class")}) & taken:
                raise ValueError(f"`{name}` clashes with `{min(own & taken)}` in the map store; rename the map")
            taken |= own
        return maps

    @field_validator("output")
    @classmethod
    def _known_scheme(cls, output: str) -> str:
        if "://" in output and output.partition("://")[0] not in OBJECT_STORES:
            raise ValueError("give a folder, or an s3://, gs:// or az:// URL")
        return output

    def at(self, base: Path) -> "Job":
        """The same job, with relative paths starting at another folder."""
        job = self.model_copy()
        job._base = base.absolute()
        return job

    def locate(self, written: str) -> str:
        """A path or URL from the job file, made absolute."""
        if "://" in written and not written.startswith("file://"):
            return written
        return str((self._base / Path(written.removeprefix("file://")).expanduser()).resolve())

    def located_sources(self) -> dict[Kind, Source]:
        return {
            kind: source.model_copy(
                update={
                    key: self.locate(text)
                    for key in ("catalog", "zarr", "pattern")
                    if (text := getattr(source, key, None))
                }
            )
            for kind, source in self.sources.active().items()
        }
