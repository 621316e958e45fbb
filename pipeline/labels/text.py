"""A file's bytes as text."""

import logging
import math
import re
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from prestomap.pipeline.errors import JobError
from prestomap.pipeline.wording import some

log = logging.getLogger(__name__)

_WINDOWS = "cp1252"
# What Excel writes as "CSV UTF-8", "Unicode text" and, in the West, "CSV". Windows-1252 comes last of those that
# fit, as the library would at times prefer it for sound UTF-8 that has a sign such as ™.
_EXPECTED = ["utf_8", "utf_16", _WINDOWS]
_WORD_BEYOND_ASCII = re.compile(r"[A-Za-z]{0,20}[^\x00-\x7f][^\s,;|\"]{0,20}")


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
    if match is None:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise JobError(f"{path} is not text in {tried}. Save it as UTF-8, or name its `encoding`, such as gbk.")
    text = str(match)
    if match.encoding == _WINDOWS and not encoding:
        # Nearly any bytes fit it, and only a reader can tell whether the words are right.
        words = list(dict.fromkeys(_WORD_BEYOND_ASCII.findall(text)))
        log.warning(
            "%s is read as Windows-1252, which gives %s. If that is wrong, name its `encoding`, such as gbk.",
            path.name,
            some([f"`{word}`" for word in words]),
        )
    return Decoded(text, match.encoding)
