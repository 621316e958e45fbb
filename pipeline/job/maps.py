"""The section of the job file that describes one map."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from prestomap.pipeline.job.fields import AnyCase, Names, PathOrUrl, Text, VectorFile, lower
from prestomap.pipeline.job.label_files import LabelFile, LabelFiles
from prestomap.pipeline.job.period import MonthField, Period
from prestomap.stac.months import Month

_KEYS_OF = {
    "presto": {
        "series", "test", "date_column", "group_column", "label_period", "outside_labels", "head", "features", "seed",
        "priors", "fitted", "smooth", "tolerance",
    },
    "meteor": {"weights", "month", "before", "after", "bands", "chip", "steps", "step_size"},
}  # fmt: skip
_HEADS = ("auto", "linear", "forest", "knn", "finetune")
_TASKS_OF = {
    "presto": ("classification", "multilabel", "regression"),
    "meteor": ("classification", "segmentation", "change"),
}


def _priors(value: Any) -> Any:
    if not isinstance(value, dict):
        if lower(value) not in ("labels", "equal"):
            raise ValueError("give `labels`, `equal`, or each class's share, as in {wheat: 0.4, maize: 0.6}")
        return lower(value)
    if len({str(share).strip().endswith("%") for share in value.values()}) > 1:
        raise ValueError("write every share as a percentage, or none")
    return {str(name): _share(name, share) for name, share in value.items()}


def _share(name: object, written: object) -> float:
    text = str(written).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise ValueError(f"the share of `{name}` is not a number; write it as 0.4 or 40%") from None
    if not 0 < share < math.inf:
        raise ValueError(f"the share of `{name}` must be above 0; to do without a class, ignore it with `classes`")
    return share


def _head(value: Any) -> Any:
    """In Python it can be a scikit-learn estimator."""
    if hasattr(value, "fit"):
        return value
    if lower(value) not in _HEADS:
        raise ValueError(f"use {', '.join(_HEADS)}; or in Python, a scikit-learn estimator")
    return lower(value)


def head_name(head: Any) -> str:
    return head if isinstance(head, str) else type(head).__name__


class Map(VectorFile):
    task: Annotated[Literal["classification", "multilabel", "regression", "segmentation", "change"], AnyCase] = (
        "classification"
    )
    method: Annotated[Literal["presto", "meteor"], AnyCase] = "presto"
    labels: LabelFiles = None
    column: Text | None = None
    classes: dict[str, Text | None] = {}

    series: LabelFiles = None
    test: LabelFiles = None
    date_column: Text | None = None
    group_column: Text | None = None
    label_period: Period | None = None
    outside_labels: Annotated[Literal["use", "ignore"], AnyCase] = "use"
    head: Annotated[Any, PlainValidator(_head), PlainSerializer(head_name)] = "auto"
    seed: int = Field(default=0, ge=0, lt=2**31)
    features: Annotated[Literal["auto", "embedding", "both", "series"], AnyCase] = "auto"
    priors: Annotated[Literal["labels", "equal"] | dict[str, float], PlainValidator(_priors)] = "labels"
    fitted: PathOrUrl | None = None
    smooth: float = Field(default=0, ge=0, le=200)
    tolerance: float | None = Field(default=None, gt=0)

    weights: PathOrUrl | None = None
    month: MonthField | None = None
    before: Period | None = None
    after: Period | None = None
    bands: Names = ()
    chip: int | None = Field(default=None, ge=16, le=256, multiple_of=8)
    steps: int | None = Field(default=None, ge=1, le=1000)
    step_size: float | None = Field(default=None, gt=0)

    @property
    def takes_outside_labels(self) -> bool:
        """METEOR cuts its chips from the cube, which ends with the region."""
        return self.method == "presto" and self.outside_labels == "use"

    @property
    def has_given_head(self) -> bool:
        return not isinstance(self.head, str)

    def each_file(self, key: Literal["labels", "series", "test"]) -> list["Map"]:
        """For each file that a key names, the map as if it had that file alone as its `labels`.

        The map's `layer`, `crs` and `encoding` describe its `labels`, or if it has none its `series`.
        """
        given = getattr(self, key)
        entries = [LabelFile(file=given)] if isinstance(given, str) else given or ()
        is_described = key == ("labels" if self.labels else "series")
        common = {} if is_described else dict.fromkeys(VectorFile.model_fields)
        files = []
        for entry in entries:
            own = {name: getattr(entry, name) for name in entry.model_fields_set - {"file"}}
            files.append(self.model_copy(update=common | own | {"labels": entry.file}))
        return files

    @property
    def side(self) -> int:
        """Of METEOR's chips."""
        return self.chip or (32 if self.task == "classification" else 64)

    @property
    def at_month(self) -> Month:
        if self.month is None:
            raise ValueError("give the `month` whose image METEOR is to map, such as 2021-07")
        return self.month

    @property
    def image_months(self) -> list[tuple[Month, ...]]:
        """The runs of months that a METEOR map learns from."""
        return [self.before.each_month, self.after.each_month] if self.before and self.after else [(self.at_month,)]

    @model_validator(mode="before")
    @classmethod
    def _implied_method(cls, value: Any) -> Any:
        implied = isinstance(value, dict) and lower(value.get("task")) in ("segmentation", "change")
        return {"method": "meteor"} | value if implied else value

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        other = "meteor" if self.method == "presto" else "presto"
        foreign = self.model_fields_set & _KEYS_OF[other]
        if foreign:
            raise ValueError(f"`{min(foreign)}` belongs to `method: {other}`; set that, or remove the key")
        if self.task not in _TASKS_OF[self.method]:
            raise ValueError(f"`method: {self.method}` does {', '.join(_TASKS_OF[self.method])}, but not {self.task}")
        if self.task == "change":
            self._check_change()
        elif self.before or self.after:
            raise ValueError("`before` and `after` belong to `task: change`")
        elif self.fitted:
            others = self.model_fields_set - {"fitted", "task", "smooth", "tolerance"}
            if others:
                raise ValueError(f"a `fitted` head is used as it is; remove `{min(others)}`")
        elif not (self.labels or self.series) or not {"task", "month"} & self.model_fields_set:
            raise ValueError("give `task`, `labels` or `series`, and `column`; or a saved head as `fitted`")
        elif self.method == "meteor":
            self.at_month  # noqa: B018
        if self.features == "series" and self.head == "finetune":
            raise ValueError("`features: series` uses no encoder, so there is none to fine-tune; choose another `head`")
        if self.task != "classification" and self.priors != "labels":
            raise ValueError(f"`priors` are the shares of classes that exclude each other, which a {self.task} has not")
        renames_a_value = any(new not in (None, old) for old, new in self.classes.items())
        if self.task == "regression" and (self.smooth or renames_a_value):
            raise ValueError("a regression has no `smooth`, and its `classes` can only ignore values: `{-9999: null}`")
        return self

    def _check_change(self) -> None:
        if not self.before or not self.after or self.before.each_month[-1] >= self.after.start:
            raise ValueError("give the periods `before` and, later, `after`, each like `{start: 2021-05, months: 2}`")
        unused = self.model_fields_set & {"month", "column", "classes"}
        if unused:
            raise ValueError(f"a change map has no `{min(unused)}`: its `labels`, if any, are all places that changed")
