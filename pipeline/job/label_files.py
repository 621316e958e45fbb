"""The keys of a map that name files of labels: one path, or a list of paths or of files with settings of their own."""

from typing import Annotated, Any

from pydantic import TypeAdapter, WrapValidator, model_validator

from prestomap.pipeline.job.fields import LocalPath, Text, VectorFile
from prestomap.pipeline.job.period import Period

MOST_FILES = 1000


class LabelFile(VectorFile):
    """What it does not say is as the map says."""

    file: LocalPath
    column: Text | None = None
    date_column: Text | None = None
    group_column: Text | None = None
    label_period: Period | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value


def _one_or_several(value: Any) -> str | tuple[LabelFile, ...] | None:
    if value is None:
        return None
    if isinstance(value, dict | LabelFile):
        return (LabelFile.model_validate(value),)
    if not isinstance(value, list | tuple):
        return _ONE.validate_python(value)
    if not 1 <= len(value) <= MOST_FILES:
        raise ValueError(f"list from 1 to {MOST_FILES} files")
    return _SEVERAL.validate_python(value)


_ONE = TypeAdapter[str](LocalPath, config=LabelFile.model_config)
_SEVERAL = TypeAdapter(tuple[LabelFile, ...])
LabelFiles = Annotated[str | tuple[LabelFile, ...] | None, WrapValidator(lambda value, _: _one_or_several(value))]
