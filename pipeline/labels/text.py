"""A file's bytes as text."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from prestomap.pipeline.errors import JobError

log = logging.getLogger(__name__)

_WINDOWS = "cp1252"
# What Excel writes as "CSV UTF-8", "Unicode text" and, in the West, "CSV".
_EXPECTED = ["utf_8", "utf_16", _WINDOWS]
# How unlike writing a text may be, on charset-normalizer's scale, when its encoding is not named.
_MOST_DISORDER = 0.2


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode(content: bytes, encoding: str | None, path: Path) -> Decoded:
    """In the `encoding` that the user has named, or else in one of those that are expected."""
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=[encoding] if encoding else _EXPECTED,
        threshold=math.inf if encoding else _MOST_DISORDER,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise JobError(f"{path} is not text in {tried}. Save it as UTF-8, or name its `encoding`, such as gbk.")
    if match.encoding == _WINDOWS and not encoding and not content.isascii():
        log.warning("%s is read as Windows-1252. If its names look wrong, name its `encoding`.", path.name)
    return Decoded(str(match), match.encoding)
