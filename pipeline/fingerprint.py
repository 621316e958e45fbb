"""Short hashes of what something was made from."""

import hashlib
import json
from collections.abc import Iterable

_ENCODER = json.JSONEncoder(sort_keys=True, default=str)


def fingerprint(*parts: object) -> str:
    """Equal for equal parts. A part is anything that JSON can hold, or that `str` describes fully."""
    return digest(_ENCODER.encode(parts).encode())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def combined(fingerprints: Iterable[str]) -> str:
    """One for many, whatever their order."""
    return fingerprint(sum(int(text, 16) for text in fingerprints))
