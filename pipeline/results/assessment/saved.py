"""What `assess` writes in the output."""

from typing import Any, Literal

from prestomap.pipeline.fingerprint import fingerprint
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.pipeline.storage import names

# An estimate from a random sample, and a plain score on other labels. Neither takes the other's place.
Kind = Literal["estimate", "test"]


def _stem(maps: PublishedMaps, name: str) -> str:
    return f"{names.ASSESSMENTS}/{maps.period}/{name}"


def _latest_file(maps: PublishedMaps, name: str, kind: Kind) -> str:
    return _stem(maps, name) + {"estimate": ".json", "test": ".test.json"}[kind]


def save_result(maps: PublishedMaps, name: str, kind: Kind, result: dict[str, Any]) -> None:
    """As the latest of its kind, and among all of them."""
    saved = result | {"version": maps.version(name)}
    maps.output.write_json(f"{_stem(maps, name)}/{fingerprint(saved)}.json", saved)
    maps.output.write_json(_latest_file(maps, name, kind), saved)


def latest_result(maps: PublishedMaps, name: str, kind: Kind) -> dict[str, Any] | None:
    """If it is of this version of the map."""
    saved: dict[str, Any] | None = maps.output.read_json(_latest_file(maps, name, kind))
    return saved if saved and saved.get("version") == maps.version(name) else None
