"""Kinds of value that several sections of the job file take."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field


def lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def switched(value: Any) -> Any:
    """A word for on as a section with its defaults, and one for off as null."""
    word = str(value).lower()
    return {} if word in ("true", "yes", "on") else None if word in ("false", "no", "off", "none") else value


AnyCase = BeforeValidator(lower)
Text = Annotated[str, Field(min_length=1)]
PrecisionField = Annotated[Literal["auto", "float32", "bfloat16"], AnyCase]
