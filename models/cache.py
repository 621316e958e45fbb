"""The user's cache, for what is slow to make and the same every time."""

import hashlib
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import pooch

log = logging.getLogger(__name__)

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(pooch.os_cache("prestomap"))


def cached(kind: str, recipe: bytes, make: Callable[[], bytes]) -> bytes:
    """A file starts with the digest of the rest, so a damaged one is made again. Without a cache, it always is."""
    file = cache_folder() / kind / hashlib.sha256(recipe).hexdigest()
    try:
        kept = file.read_bytes()
    except OSError:
        kept = b""
    if kept[:_DIGEST_BYTES] == hashlib.sha256(kept[_DIGEST_BYTES:]).digest():
        return kept[_DIGEST_BYTES:]

    content = make()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as partial:
            partial.write(hashlib.sha256(content).digest() + content)
        Path(partial.name).replace(file)
    except OSError as error:
        log.debug("%s is not kept: %s", file, error)
    return content
