"""Read a job file, and explain what is wrong with it."""

import json
import typing
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.schema import Job
from prestomap.pipeline.job.yaml_file import read_yaml
from prestomap.stac.privacy import public_site, redact

JobLike = Job | str | Path
AnySection = typing.TypeVar("AnySection", bound=BaseModel)

# The keys that lead to a value in the job file.
_Location = tuple[int | str, ...]

_LONGEST_QUOTED_VALUE = 200


def as_job(job: JobLike) -> Job:
    return job if isinstance(job, Job) else load_job(job)


def load_job(path: str | Path) -> Job:
    """The job in a YAML file. Its relative paths start at the file's folder."""
    path = Path(path)
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise JobError(f"{path} holds no `key: value` lines. `prestomap init` writes an example.")
    try:
        return Job.model_validate(content).at(path.parent)
    except ValidationError as error:
        lines = [f"{path}: {explanation}" for explanation in _explain(error.errors())]
        raise JobError("\n".join(lines)) from None


def checked(section: type[AnySection], **options: Any) -> AnySection:
    """From a function's arguments or a command's options, of which those that are None were not given."""
    try:
        return section.model_validate({key: value for key, value in options.items() if value is not None})
    except ValidationError as error:
        raise JobError("\n".join(map(_explain_value, error.errors()))) from None


def _explain(errors: list[ErrorDetails]) -> Iterator[str]:
    """Unknown keys come first. A key that was only misspelt is not also reported as missing."""
    unknown_keys = [error["loc"] for error in errors if error["type"] == "extra_forbidden"]
    other_errors = [error for error in errors if error["type"] != "extra_forbidden"]

    misspelt = set()
    for location in unknown_keys:
        section = location[:-1]
        allowed = _keys_at(section)
        close = get_close_matches(str(location[-1]).lower(), allowed, n=1)
        if close:
            misspelt.add((*section, close[0]))
            yield f"unknown key `{_dotted(location)}`. Did you mean `{close[0]}`?"
        else:
            yield f"unknown key `{_dotted(location)}`. Use {', '.join(allowed)}."

    for error in other_errors:
        if error["type"] != "missing":
            yield _explain_value(error)
        elif error["loc"] not in misspelt:
            yield f"`{_dotted(error['loc'])}` is missing. Add it."


def _explain_value(error: ErrorDetails) -> str:
    if error["type"] == "model_type":
        problem = f"it should be a mapping with keys from {', '.join(_keys_at(error['loc']))}"
    else:
        problem = error["msg"].removeprefix("Value error, ")
    problem = problem[0].lower() + problem[1:]

    key = _dotted(error["loc"])
    if not key:
        sentence = f"{problem}."
    elif isinstance(error["input"], dict):
        sentence = f"`{key}`: {problem}."
    else:
        sentence = f"`{key}` is {_quoted(error['input'])}: {problem}."
    return sentence.replace('"', "")


def _quoted(value: object) -> str:
    """Short, and without any credential."""
    if isinstance(value, str):
        value = public_site(value)
    text = json.dumps(value, ensure_ascii=False, default=str)
    return redact(text)[:_LONGEST_QUOTED_VALUE]


def _dotted(location: _Location) -> str:
    return ".".join(map(str, location))


def _keys_at(location: _Location) -> list[str]:
    """The keys that the schema allows in the section at a location."""
    section: type[BaseModel] = Job
    for step in location:
        field = section.model_fields.get(str(step))
        if field:
            section = next(_sections_in(field.annotation), section)
    return list(section.model_fields)


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections_in(argument)
