"""Every key of the job file. `docs/job-file.md` describes them for users."""

import math
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    field_validator,
    model_validator,
)

from prestomap.pipeline.job.fields import AnyCase, PrecisionField, Text, lower, switched
from prestomap.pipeline.job.training import Pretrain, Samples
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
_RESERVED_NAMES = (
    *("x", "y", "time", "spatial_ref", "feature", "embedding", "embedding_scale", "embedding_model"),
    *("observed_months", "true_colour", "colour"),
)
_LAYER_SUFFIXES = (
    *("", "_probability", "_class", "_lower", "_upper", "_dissimilarity", "_applicable", "_model", "_unsmoothed"),
    *("_month", "_score", "_date"),
)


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


MonthField = Annotated[Month, PlainValidator(_month), PlainSerializer(str)]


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
    """From `start`; or the `last` so many complete months, ending `lag` months earlier."""

    start: MonthField
    months: int = Field(default=12, ge=1, le=24)
    last: int | None = Field(default=None, ge=1, le=24)
    lag: int = Field(default=0, ge=0, le=24)

    @model_validator(mode="before")
    @classmethod
    def _from_today(cls, value: Any) -> Any:
        if not isinstance(value, dict) or not {"last", "lag"} & value.keys():
            return value
        last, lag = (str(value.get(key, 0)) for key in ("last", "lag"))
        if {"start", "months"} & value.keys() or not (last.isdigit() and lag.isdigit() and 1 <= int(last) <= 24):
            raise ValueError("give either `start` and `months`, or `last` as a number of months from 1 to 24")
        return value | {"start": Month.of(datetime.now(UTC)) + -(int(last) + int(lag)), "months": last}

    def nearest(self, middle: float) -> "Period":
        """The same calendar months in the past or present year that centres best on a moment.

        `middle` is in months after this period's start. At a draw, the year nearer to this period's wins.
        """
        distance = (middle - self.months / 2) / 12
        years = int(math.copysign(math.ceil(abs(distance) - 0.5), distance))
        years = min(years, max(0, (Month.of(datetime.now(UTC)) - self.start) // 12))
        return Period(start=self.start + 12 * years, months=self.months)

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
        return switched(value)

    @model_validator(mode="after")
    def _any(self) -> Self:
        if not self.active():
            raise ValueError("every source is null, which leaves nothing to map from")
        return self

    @classmethod
    def of_landcover(cls, source: LandcoverSource) -> "Sources":
        return cls(s2=None, s1=None, weather=None, dem=None, landcover=source)

    def active(self) -> dict[Kind, Source]:
        return {source.kind: source for _, source in self if source is not None}


class Model(Section):
    weights: Text = "presto"


class Map(VectorFile):
    task: Annotated[Literal["classification", "multilabel", "regression", "segmentation", "change"], AnyCase] = (
        "classification"
    )
    labels: Text | None = None
    column: Text | None = None
    classes: dict[str, Text | None] = {}
    date_column: Text | None = None
    label_period: Period | None = None
    head: Annotated[Literal["auto", "linear", "forest", "knn", "finetune"], AnyCase] = "auto"
    features: Annotated[Literal["auto", "embedding", "both"], AnyCase] = "auto"
    fitted: Text | None = None
    method: Annotated[Literal["presto", "meteor"], AnyCase] = "presto"
    smooth: float = Field(default=0, ge=0, le=200)
    tolerance: float | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.fitted:
            if others := self.model_fields_set - {"fitted", "task", "smooth", "tolerance"}:
                raise ValueError(f"a `fitted` head is used as it is; remove `{min(others)}`")
        elif not self.labels or "task" not in self.model_fields_set:
            raise ValueError("give `task`, `labels` and `column`, or a head from another job as `fitted`")
        if self.task == "regression" and any(self.classes.values()):
            raise ValueError("in a regression, `classes` can only ignore values, as in `classes: {-9999: null}`")
        return self


class Mask(Section):
    """Map only where a raster, the land cover or another job's map has one of `classes`."""

    raster: Text | None = None
    landcover: LandcoverSource | None = None
    map: Text | None = None
    name: Text | None = None
    classes: tuple[str, ...] = ()

    @field_validator("landcover", mode="before")
    @classmethod
    def _switched(cls, value: Any) -> Any:
        return switched(value)

    @field_validator("classes", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [str(each) for each in (value if isinstance(value, list | tuple) else [value])]

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(each is not None for each in (self.raster, self.landcover, self.map)) != 1:
            raise ValueError("give one of `raster: PATH`, `landcover: true` and `map: PATH`")
        if (not self.raster and not self.classes) or bool(self.map) != bool(self.name):
            raise ValueError("give the `classes` to keep, and with `map` the `name` of the map in that store")
        return self


class GridSettings(Section):
    tile: int = Field(default=512, ge=8, le=2048)
    crs: int | None = None

    @field_validator("crs", mode="before")
    @classmethod
    def _projected(cls, value: Any) -> int | None:
        import pyproj

        try:
            crs = None if value is None else pyproj.CRS(str(value))
        except pyproj.exceptions.CRSError:
            raise ValueError("this is no known CRS; give a code such as EPSG:3035") from None
        if crs and not (crs.to_epsg() and crs.is_projected and crs.axis_info[0].unit_name == "metre"):
            raise ValueError("the grid needs a projected CRS in metres with an EPSG code, such as EPSG:3035")
        return crs.to_epsg() if crs else None


class CubeSettings(Section):
    keep: Literal["all", "period", "none"] = "all"

    @field_validator("keep", mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        switch = switched(lower(value))
        return "all" if switch == {} else switch or "none"


class Inference(Section):
    mode: Annotated[Literal["exact", "fast"], AnyCase] = "exact"
    precision: PrecisionField = "auto"
    agreement: float = Field(default=0.99, ge=0.5, le=0.9995)
    sample: int | None = Field(default=None, ge=1000, le=1_000_000)


class Compute(Section):
    address: Text | None = None
    workers: int | None = Field(default=None, ge=1)
    gpu: bool | None = None
    price: float = Field(default=0.04, ge=0)
    storage_price: float = Field(default=23, ge=0)


class Job(Section):
    """A validated job file. Relative paths in it start at `base`."""

    region: Region
    period: Period
    sources: Sources = Sources()
    model: Model = Model()
    maps: dict[str, Map] = {}
    label_period: Period | None = None
    embeddings: bool = False
    mask: Mask | None = None
    cube: CubeSettings = CubeSettings()
    samples: Samples = Samples()
    pretrain: Pretrain = Pretrain()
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
            if (own := {f"{name.lower()}{suffix}" for suffix in _LAYER_SUFFIXES}) & taken:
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

    @property
    def sample_period(self) -> Period:
        """Scattered sites have the paper's 24 months, unless the period says how many."""
        stated = not self.samples.sites or "months" in self.period.model_fields_set
        return self.period if stated else self.period.model_copy(update={"months": 24})

    def only(self, sources: Sources, period: Period) -> "Job":
        """A job that reads other sources or months, and keeps no cube."""
        changes = {"sources": sources, "period": period, "maps": {}, "mask": None, "cube": CubeSettings(keep="none")}
        return self.model_copy(update=changes)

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
