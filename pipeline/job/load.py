"""Read a job file, and explain what is wrong with it."""

import json
import typing
from collections.abc import Hashable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.job.schema import Job
from prestomap.stac.privacy import public_site, redact

JobLike = Job | str | Path

_LARGEST_BYTES = 1_000_000


class _Loader(yaml.SafeLoader):
    """Leaves every value as the text that was typed, and refuses a repeated key.

    YAML's own guesses would turn the class `no` into false and the code `010` into 8. The schema knows each type.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def as_job(job: JobLike) -> Job:
    return job if isinstance(job, Job) else load_job(job)


def load_job(path: str | Path) -> Job:
    """The job in a YAML file. Its relative paths start at the file's folder."""
    path = Path(path)
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise JobError(f"{path} is larger than 1 MB, so it is no job file. `prestomap init` writes one.")
        content = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise JobError(f"{path} cannot be read ({error.strerror}). `prestomap init` writes a job file.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "a tab is used; indent with spaces" if "'\\t'" in str(error.problem) else error.problem
        if "\u00a0".encode() in path.read_bytes():
            problem = f"{problem}; the file has no-break spaces, as copied text often does, so retype its spaces"
        raise JobError(f"{path}{line}: {problem}. Mend the YAML there.") from None
    except yaml.YAMLError:
        raise JobError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not isinstance(content, dict):
        raise JobError(f"{path} holds no `key: value` lines. `prestomap init` writes an example.")
    try:
        return Job.model_validate(content).at(path.parent)
    except ValidationError as error:
        raise JobError("\n".join(f"{path}: {line}" for line in _explain(error.errors()))) from None


def _explain(errors: list[ErrorDetails]) -> Iterator[str]:
    meant = set()
    for error in sorted(errors, key=lambda error: error["type"] != "extra_forbidden"):
        *parents, last = error["loc"] or ("",)
        place = ".".join(map(str, error["loc"]))
        if error["type"] == "extra_forbidden":
            keys = _keys_at(parents)
            close = get_close_matches(str(last).lower(), keys, n=1)
            meant |= {(*parents, key) for key in close}
            yield f"unknown key `{place}`. " + (f"Did you mean `{close[0]}`?" if close else f"Use {', '.join(keys)}.")
        elif error["type"] == "missing":
            if error["loc"] not in meant:
                yield f"`{place}` is missing. Add it."
        else:
            problem = error["msg"].removeprefix("Value error, ")
            if error["type"] == "model_type":
                problem = f"it should be a mapping with keys from {', '.join(_keys_at(list(error['loc'])))}"
            value = public_site(error["input"]) if isinstance(error["input"], str) else error["input"]
            shown = (
                ""
                if isinstance(value, dict)
                else f" is {redact(json.dumps(value, ensure_ascii=False, default=str))[:200]}"
            )
            where = f"`{place}`{shown}: " if place else ""
            yield f"{where}{problem[0].lower()}{problem[1:]}.".replace('"', "")


def _keys_at(location: list[int | str]) -> list[str]:
    """The keys that the schema allows in the section at a location."""
    section: type[BaseModel] = Job
    for step in location:
        if field := section.model_fields.get(str(step)):
            section = next(_sections_in(field.annotation), section)
    return list(section.model_fields)


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _sections_in(argument)
