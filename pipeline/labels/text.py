"""A file's bytes as text."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from prestomap.pipeline.errors import JobError

log = logging.getLogger(__name__)

_WINDOWS = "cp1252"
# What Excel writes as "CSV UTF-8", "Unicode text" and, in the West, "CSV". Windows-1252 comes last of those that
# fit, as the library would at times prefer it for sound UTF-8 that has a sign such as ™.
_EXPECTED = ["utf_8", "utf_16", _WINDOWS]
# Nearly any bytes fit Windows-1252. Beyond this, on the library's scale, they are unlike any writing in it.
_MOST_CHAOS = 0.2


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode(content: bytes, encoding: str | None, path: Path) -> Decoded:
    """In the `encoding` that the user has named, or else in one of those that are expected."""
    expected = [encoding] if encoding else _EXPECTED
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=expected, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: match.encoding == _WINDOWS, default=None)
    is_a_guess = match is not None and match.encoding == _WINDOWS and not encoding
    if match is None or (is_a_guess and match.chaos >= _MOST_CHAOS):
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise JobError(f"{path} is not text in {tried}. Save it as UTF-8, or name its `encoding`, such as gbk.")
    if is_a_guess:
        log.warning("%s is read as Windows-1252. If its names look wrong, name its `encoding`.", path.name)
    return Decoded(str(match), match.encoding)
