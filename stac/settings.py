"""What a user can say about a source and about the network. These models are sections of the job file."""

from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from prestomap.stac import bands
from prestomap.stac.privacy import parse
from prestomap.stac.providers import PROVIDERS

if TYPE_CHECKING:
    from prestomap.stac.sensor import Sensor


def check_url(text: str) -> str:
    if "://" in text and not text.startswith("file://") and parse(text) is None:
        raise ValueError("this URL has no clear host; in a password, write / as %2F, ? as %3F and # as %23")
    return text


Location = Annotated[str, AfterValidator(check_url)]


class Section(BaseModel):
    """A block of settings in which an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True, hide_input_in_errors=True
    )


class Network(Section):
    """How patient to be.

    Attributes:
        connections: The requests that one machine may have open to one host. By default, it goes by its cores.
        mirrors: Maps the start of a URL to the text that replaces it in every request.
    """

    timeout: float = Field(default=30, gt=0, le=3600)
    attempts: int = Field(default=7, ge=1, le=100)
    backoff: float = Field(default=0.5, ge=0, le=60)
    connections: int | None = Field(default=None, ge=1, le=4096)
    mirrors: dict[str, Location] = {}


class Scaling(Section):
    """How stored numbers become physical values: number x scale + offset, in `units`."""

    scale: float | None = Field(default=None, gt=0)
    offset: float | None = None
    nodata: float | None = None
    units: str | None = None


class AssetMap(Scaling):
    """Where one variable is in an item: the asset's key, and the raster band or Zarr variable within it."""

    name: str | None = None
    band: int = Field(default=1, ge=1)
    variable: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class _BuiltInSensor:
    """The `SENSOR` of a module of `sources`, imported when first used: reading a job file needs no raster library."""

    def __init__(self, module: str) -> None:
        self.module = module

    def __get__(self, instance: object, owner: type) -> "Sensor":
        sensor: Sensor = import_module(f"prestomap.stac.sources.{self.module}").SENSOR
        return sensor


def _built_in(module: str) -> "Sensor":
    return cast("Sensor", _BuiltInSensor(module))


class Source(Scaling):
    """Where one kind of data comes from. Scaling given here holds for every asset that does not give its own.

    A subclass needs only `sensor`.

    Attributes:
        kind: The sensor's name.
        variables: What an item holds an asset for. By default, the sensor's variables that are not counts.
        optional: Those of them that a catalogue may lack.
        unscaled: Those of them that the source's scaling does not hold for.
        reads_zarr: Whether its assets may be Zarr stores, in which an array is named by `variable`.
    """

    sensor: ClassVar["Sensor"]
    kind: ClassVar[str]
    variables: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]] = ()
    unscaled: ClassVar[tuple[str, ...]] = ()
    reads_zarr: ClassVar[bool] = False

    provider: str | None = None
    catalog: Location | None = None
    collection: str | None = None
    assets: dict[str, AssetMap | None] = {}
    exclude: tuple[str, ...] = ()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        declared = vars(cls)
        if "sensor" in declared and "kind" not in declared:
            cls.kind = cls.sensor.name
        if "sensor" in declared and "variables" not in declared:
            cls.variables = tuple(variable.name for variable in cls.sensor.variables if not variable.is_count)

    @model_validator(mode="before")
    @classmethod
    def _from_provider_name(cls, value: Any) -> Any:
        return {"provider": value} if isinstance(value, str) else value

    @field_validator("provider")
    @classmethod
    def _known_provider(cls, name: str | None) -> str | None:
        if name is None:
            return None
        offered = [key for key, provider in PROVIDERS.items() if cls.kind in provider.collections]
        key = "-".join(name.lower().replace("_", " ").split())
        if key not in offered:
            raise ValueError(f"choose one of {', '.join(offered)}, or give {{catalog: ..., collection: ...}}")
        return key

    @field_validator("exclude", mode="before")
    @classmethod
    def _from_one_id(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("assets")
    @classmethod
    def _known_variables(cls, assets: dict[str, AssetMap | None]) -> dict[str, AssetMap | None]:
        spelling = {name.lower(): name for name in cls.variables}
        for name, asset in assets.items():
            if name.lower() not in spelling:
                raise ValueError(f"`{name}` is none of {', '.join(cls.variables)}")
            if asset is None and spelling[name.lower()] not in cls.optional:
                raise ValueError(f"`{name}` is needed; to do without it, set the whole source to null")
            if asset and asset.variable and not cls.reads_zarr:
                raise ValueError(f"`{name}` is read from a raster file, which has no `variable`; use `name` or `band`")
        return {spelling[name.lower()]: asset for name, asset in assets.items()}

    @property
    def location(self) -> str | None:
        """The path or URL that the job gives, if it names no provider."""
        return self.catalog

    def mapping(self, variable: str) -> AssetMap | None:
        """What the user said of a variable, or None if they said that the source lacks it."""
        asset = self.assets.get(variable, AssetMap())
        if asset is None or variable in self.unscaled:
            return asset
        shared = {key: getattr(self, key) for key in Scaling.model_fields if getattr(asset, key) is None}
        return asset.model_copy(update=shared)


class OpticalSource(Source):
    sensor = _built_in("optical")
    kind = "s2"
    variables = (*bands.OPTICAL, bands.SCL)
    optional = variables
    unscaled = (bands.SCL,)

    cloud_buffer: float = Field(default=0, ge=0, le=2000)
    max_cloud_cover: float = Field(default=100, ge=0, le=100)


class RadarSource(Source):
    sensor = _built_in("radar")
    kind = "s1"
    variables = bands.RADAR

    direction: Literal["auto", "ascending", "descending"] = "auto"


class TerrainSource(Source):
    sensor = _built_in("terrain")
    kind = "dem"
    variables = bands.TERRAIN[:1]


class LandcoverSource(Source):
    sensor = _built_in("landcover")
    kind = "landcover"
    variables = (bands.LANDCOVER,)

    classes: dict[int, Annotated[int, Field(ge=0, le=9)]] = {}


class WeatherSource(Source):
    sensor = _built_in("weather")
    kind = "weather"
    variables = bands.WEATHER
    reads_zarr = True

    zarr: Location | None = None
    pattern: Location | None = None

    @property
    def location(self) -> str | None:
        return self.catalog or self.zarr or self.pattern

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        given = [key for key in ("catalog", "zarr", "pattern") if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(f"give only one of {' and '.join(given)}")
        if self.pattern and not all(field in self.pattern for field in ("{month}", "{band}")):
            raise ValueError("`pattern` needs both {month} and {band}")
        if self.units or self.scale or self.offset:
            raise ValueError("temperature and rain differ in units, so give units and scaling for each under `assets`")
        return self


BUILT_IN_SOURCES: tuple[type[Source], ...] = (OpticalSource, RadarSource, WeatherSource, TerrainSource, LandcoverSource)
