"""Short digests of what something was made from."""

import hashlib
import json


def fingerprint(*parts: object) -> str:
    """Equal for equal parts. A part is anything that JSON can hold, or that `str` describes fully."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]
