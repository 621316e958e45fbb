"""Every key of the job file. `docs/job-file.md` describes them for users."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PlainValidator,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    field_validator,
    model_validator,
)

from prestomap.models.encoder import Encoder
from prestomap.models.series import CHANNELS
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job import layer_names
from prestomap.pipeline.job.fields import (
    AnyCase,
    LocalPath,
    PathOrUrl,
    PrecisionField,
    Text,
    VectorFile,
    lower,
    switched,
)
from prestomap.pipeline.job.maps import Map
from prestomap.pipeline.job.period import Period
from prestomap.pipeline.job.training import Metatrain, Pretrain, Samples
from prestomap.stac.bands import LANDCOVER
from prestomap.stac.settings import (
    BUILT_IN_SOURCES,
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
RESOLUTIONS = (10, 20, 30, 60)


def check_output_url(url: str) -> None:
    """An output's URL is printed and saved whole, so it may hold no credential."""
    if "://" in url and re.search(r"\?|://.*:.*@", url):
        raise ValueError("give the URL without a password or query, and put credentials in the environment")


class Region(VectorFile):
    bbox: tuple[float, float, float, float] | None = None
    file: LocalPath | None = None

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
        if self.bbox and (self.crs or self.layer or self.encoding):
            raise ValueError("`crs`, `layer` and `encoding` describe a `file`; a `bbox` is always in degrees")
        return self


class Sources(Section):
    """For a sensor of your own, give a job an instance of a subclass that has a field of the sensor's name."""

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

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        """The cube keeps a source under its sensor's name, and a variable under its own."""
        for key, source in self:
            if source is not None and key != source.kind:
                raise ValueError(f"`{key}` holds the sensor `{source.kind}`; give the field and its sensor one name")
        if all(type(source) in BUILT_IN_SOURCES for source in self.active().values()):
            return self  # Their sensors are slow to import.
        owners: dict[str, str] = {}
        for key, source in self.active().items():
            for variable in source.sensor.variables:
                owner = owners.setdefault(variable.name, key)
                if owner != key:
                    raise ValueError(f"`{owner}` and `{key}` both have the variable `{variable.name}`; rename one")
        return self

    @classmethod
    def of_landcover(cls, source: LandcoverSource) -> "Sources":
        return cls(s2=None, s1=None, weather=None, dem=None, landcover=source)

    @property
    def extra_variables(self) -> tuple[str, ...]:
        """Those of users' own sensors that models are given."""
        own = [source for source in self.active().values() if type(source) not in BUILT_IN_SOURCES]
        variables = [variable for source in own for variable in source.sensor.variables if not variable.is_count]
        return tuple(sorted(variable.name for variable in variables if variable.name not in (*CHANNELS, LANDCOVER)))

    def active(self) -> dict[str, Source]:
        """By the sensor's name."""
        return {source.kind: source for _, source in self if source is not None}


def _an_encoder(value: Any) -> Any:
    if value is not None and not hasattr(value, "embed"):
        raise ValueError("an encoder can be given only in Python; name a file as `weights`")
    return value


class Model(Section):
    """`encoder` can be given only in Python, and then takes the place of Presto."""

    weights: PathOrUrl = "presto"
    encoder: Annotated[Encoder | None, PlainValidator(_an_encoder)] = Field(default=None, exclude=True)


class Mask(VectorFile):
    """Map only within the polygons of a `file`, or where a raster, land cover or another map has one of `classes`."""

    file: LocalPath | None = None
    column: Text | None = None
    raster: PathOrUrl | None = None
    landcover: LandcoverSource | None = None
    map: PathOrUrl | None = None
    name: Text | None = None
    classes: tuple[str, ...] = ()

    @field_validator("landcover", mode="before")
    @classmethod
    def _switched(cls, value: Any) -> Any:
        return switched(value)

    @field_validator("classes", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        classes = value if isinstance(value, list | tuple) else [value]
        return [str(name) for name in classes]

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.file, self.raster, self.landcover, self.map)) != 1:
            raise ValueError("give one of `file: PATH`, `raster: PATH`, `landcover: true` and `map: PATH`")
        if not self.file and (self.column or self.layer or self.crs or self.encoding):
            raise ValueError("`column`, `layer`, `crs` and `encoding` describe a `file` of polygons")
        if self.file and bool(self.column) != bool(self.classes):
            raise ValueError("to keep only some polygons, give both their `classes` and the `column` that has them")
        if not (self.file or self.raster or self.classes) or bool(self.map) != bool(self.name):
            raise ValueError("give the `classes` to keep, and with `map` the `name` of the map in that store")
        return self


class GridSettings(Section):
    tile: int = Field(default=512, ge=8, le=2048)
    crs: int | None = None
    resolution: int = 10

    @field_validator("resolution", mode="before")
    @classmethod
    def _in_metres(cls, value: Any) -> int:
        metres = re.sub(r"([.,]0+)?\s*(m|metres|meters)?$", "", str(value).strip().lower(), count=1)
        if metres not in map(str, RESOLUTIONS):
            raise ValueError(f"give a pixel's side in metres: {', '.join(map(str, RESOLUTIONS))}")
        return int(metres)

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
    address: PathOrUrl | None = None
    workers: int | None = Field(default=None, ge=1)
    gpu: bool | None = None
    price: float = Field(default=0.04, ge=0)
    storage_price: float = Field(default=23, ge=0)
    write_price: float = Field(default=5, ge=0)
    read_price: float = Field(default=0.4, ge=0)
    egress_price: float = Field(default=90, ge=0)
    transfer_price: float = Field(default=0, ge=0)
    megabits: float = Field(default=200, gt=0)


class Job(Section):
    """A validated job file. Relative paths in it start at `base`."""

    title: Text = "Satellite maps"
    region: Region
    period: Period
    sources: SerializeAsAny[Sources] = Sources()
    model: Model = Model()
    maps: dict[str, Map] = {}
    label_period: Period | None = None
    embeddings: bool = False
    mask: Mask | None = None
    cube: CubeSettings = CubeSettings()
    samples: Samples = Samples()
    pretrain: Pretrain = Pretrain()
    metatrain: Metatrain = Metatrain()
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
        taken = set(layer_names.RESERVED)
        for name in maps:
            if not re.fullmatch(r"[^\W_][\w-]{0,63}", name):
                raise ValueError(f"`{name}` cannot name a map; use up to 64 letters, digits, `_` and `-`")
            layers = layer_names.names_taken_by(name.lower())
            if layers & taken:
                raise ValueError(
                    f"`{name}` clashes with `{min(layers & taken)}`, a layer of the store or of another map; rename it"
                )
            taken |= layers
        return maps

    @field_validator("output")
    @classmethod
    def _known_scheme(cls, output: str) -> str:
        if "://" in output and output.partition("://")[0] not in OBJECT_STORES:
            raise ValueError("give a folder, or an s3://, gs:// or az:// URL")
        check_output_url(output)
        return output

    @model_validator(mode="after")
    def _meteor_has_its_inputs(self) -> Self:
        for name, spec in self.meteor_maps.items():
            outside = [month for run in spec.image_months for month in run if month not in self.period.each_month]
            if outside:
                raise ValueError(f"maps.{name} needs {outside[0]}, which is outside the period; widen `period`")
            has_imagery = any(source.sensor.is_imagery for source in self.sources.active().values())
            if self.cube.keep == "none" or not has_imagery:
                raise ValueError(f"maps.{name} reads chips from a kept cube of s1 or s2; use `cube: {{keep: period}}`")
        return self

    @property
    def meteor_maps(self) -> dict[str, Map]:
        return {name: spec for name, spec in self.maps.items() if spec.method == "meteor"}

    @property
    def pixel_maps(self) -> dict[str, Map]:
        return {name: spec for name, spec in self.maps.items() if name not in self.meteor_maps}

    @property
    def may_use_encoder(self) -> bool:
        return self.embeddings or any(spec.features != "series" for spec in self.pixel_maps.values())

    @property
    def reads_chips(self) -> bool:
        """Chips reach beyond a mask, so the cube is then made for the whole region."""
        return bool(self.meteor_maps) or ("metatrain" in self.model_fields_set and not self.metatrain.chips)

    @property
    def makes_maps(self) -> bool:
        return bool(self.maps or self.embeddings)

    def at(self, base: Path) -> "Job":
        """The same job, with relative paths starting at another folder."""
        job = self.model_copy()
        job._base = base.absolute()
        return job

    def with_map(self, name: str, **keys: Any) -> "Job":
        """The same job with a new map, or with some keys of one changed."""
        earlier = self.maps.get(name)
        given = {key: getattr(earlier, key) for key in earlier.model_fields_set} if earlier else {}
        settings = {key: getattr(self, key) for key in self.model_fields_set}
        try:
            return self.model_validate(settings | {"maps": self.maps | {name: given | keys}}).at(self._base)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise JobError(f"`{key}`: {first['msg'].removeprefix('Value error, ')}.") from None

    def locate(self, written: str) -> str:
        """A path or URL from the job file, made absolute. It has forward slashes, on Windows too."""
        if "://" in written and not written.startswith("file://"):
            return written
        # Unlike `Path.expanduser`, this leaves a name such as `~$labels.xlsx` as it is.
        path = os.path.expanduser(written.removeprefix("file://"))  # noqa: PTH111
        return (self._base / path).resolve().as_posix()

    @property
    def sample_period(self) -> Period:
        """Scattered sites have the paper's 24 months, unless the period says how many."""
        stated = not self.samples.sites or "months" in self.period.model_fields_set
        return self.period if stated else self.period.model_copy(update={"months": 24})

    def only(self, sources: Sources, period: Period) -> "Job":
        """A job that reads other sources or months, and keeps no cube."""
        nothing_else = {"maps": {}, "embeddings": False, "mask": None, "cube": CubeSettings(keep="none")}
        return self.model_copy(update={"sources": sources, "period": period} | nothing_else)

    def located(self, source: Source) -> Source:
        """With any path made absolute."""
        written = {key: getattr(source, key, None) for key in ("catalog", "zarr", "pattern")}
        return source.model_copy(update={key: self.locate(text) for key, text in written.items() if text})

    def located_sources(self) -> dict[str, Source]:
        return {name: self.located(source) for name, source in self.sources.active().items()}
