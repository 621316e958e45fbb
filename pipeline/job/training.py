"""The sections of the job file that are about training an encoder. The defaults are the paper's."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from prestomap.pipeline.job.fields import AnyCase, LocalPath, Names, PathOrUrl, PrecisionField, Text, switched
from prestomap.stac.settings import LandcoverSource, Section

Strategy = Annotated[Literal["tokens", "groups", "steps", "contiguous"], AnyCase]


class Samples(Section):
    sites: int | None = Field(default=None, ge=2, le=200_000)
    site_size: int | None = Field(default=None, ge=8, le=2048)
    pixels: int = Field(default=2500, ge=1, le=100_000)
    zones: LocalPath | None = None
    zone_column: Text | None = None
    landcover: LandcoverSource | None = LandcoverSource()
    validation: float = Field(default=0.1, gt=0, le=0.5)
    seed: int = Field(default=0, ge=0)

    @field_validator("landcover", mode="before")
    @classmethod
    def _switched(cls, value: Any) -> Any:
        return switched(value)

    @model_validator(mode="after")
    def _zones_need_sites(self) -> Self:
        zones_lack_sites = self.zones and not self.sites
        column_lacks_zones = self.zone_column and not self.zones
        if zones_lack_sites or column_lacks_zones:
            raise ValueError("`zone_column` needs `zones`, and `zones` needs a number of `sites`")
        return self


class Training(Section):
    """What Presto's pre-training and METEOR's meta-training share."""

    workers: int | None = Field(default=None, ge=1)
    seed: int = Field(default=0, ge=0)
    checkpoint_seconds: float = Field(default=120, ge=0)


class Pretrain(Training):
    start_from: PathOrUrl | None = None
    width: int = Field(default=128, ge=16, le=1024, multiple_of=16)
    depth: int = Field(default=2, ge=1, le=24)
    decoder_depth: int = Field(default=2, ge=1, le=24)
    strategies: tuple[Strategy, ...] = Field(default=("tokens", "groups", "steps", "contiguous"), min_length=1)
    mask_ratio: float = Field(default=0.75, gt=0, lt=1)
    epochs: int = Field(default=20, ge=1, le=10_000)
    batch: int = Field(default=4096, ge=1, le=65_536)
    learning_rate: float = Field(default=0.001, gt=0)
    warmup: float = Field(default=0.1, ge=0, lt=1)
    weight_decay: float = Field(default=0.05, ge=0)
    precision: PrecisionField = "auto"

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        sizes = self.model_fields_set & {"width", "depth"}
        if self.start_from and sizes:
            raise ValueError(f"`start_from` settles the encoder's size; remove `{min(sizes)}`")
        return self


class Metatrain(Training):
    chips: LocalPath | None = None
    bands: Names = ()
    classes: Names = ()
    algorithm: Annotated[Literal["maml", "first-order", "protonet"], AnyCase] = "maml"
    width: int = Field(default=64, ge=2, le=256)
    chip: int | None = Field(default=None, ge=16, le=256, multiple_of=8)
    ways: int = Field(default=4, ge=2, le=20)
    shots: int = Field(default=2, ge=1, le=15)
    tasks: int = Field(default=16, ge=1, le=1024)
    step_size: float = Field(default=0.32, gt=0)
    learning_rate: float = Field(default=0.001, gt=0)
    iterations: int = Field(default=40_000, ge=1, le=10_000_000)
    cycle: int = Field(default=200, ge=1)
    validation: float = Field(default=0.25, gt=0, le=0.5)
