"""Kinds of value that several sections of the job file take."""

import codecs
import unicodedata
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from prestomap.stac.settings import Section, check_url


def lower(value: Any) -> Any:
    return unicodedata.normalize("NFKC", value).strip().lower() if isinstance(value, str) else value


def switched(value: Any) -> Any:
    """A word for on as a section with its defaults, and one for off as null."""
    word = str(value).lower()
    if word in ("true", "yes", "on"):
        return {}
    if word in ("false", "no", "off", "none"):
        return None
    return value


def as_list(value: Any) -> Any:
    """A list, from one or from names with commas between."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _local(text: str) -> str:
    if "://" in text and not text.startswith("file://"):
        raise ValueError("this file cannot be read from a URL; download it, and give its path")
    return text


def known_encoding(name: str) -> str:
    """Under the name that charset-normalizer has for it."""
    from charset_normalizer.constant import IANA_SUPPORTED

    try:
        codec = codecs.lookup(name).name.removesuffix("-sig")
    except LookupError:
        codec = None
    for supported in IANA_SUPPORTED:
        if codecs.lookup(supported).name == codec:
            return supported
    raise ValueError("this is no known encoding; give one such as utf-8, windows-1251 or gbk")


AnyCase = BeforeValidator(lower)
Text = Annotated[str, Field(min_length=1)]
PathOrUrl = Annotated[Text, AfterValidator(check_url)]
LocalPath = Annotated[Text, AfterValidator(_local)]
PrecisionField = Annotated[Literal["auto", "float32", "bfloat16"], AnyCase]
Names = Annotated[tuple[Text, ...], BeforeValidator(as_list)]


class VectorFile(Section):
    """What may have to be said about a vector file: which layer, and its CRS and encoding if it does not say."""

    layer: str | None = None
    crs: str | None = None
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = None
