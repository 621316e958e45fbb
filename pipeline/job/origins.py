"""Whether two sources are the same catalogue and collection."""

from prestomap.pipeline.fingerprint import fingerprint
from prestomap.stac.providers import is_blob


def origin_keys(provider: str | None, collection: str | None, *locations: str | None) -> tuple[str, ...]:
    """One for each spelling of its location. A job keeps one when it is moved, and the other when it is submitted."""
    return tuple(sorted({fingerprint(provider, collection, _without_token(location))[:12] for location in locations}))


def _without_token(location: str | None) -> str | None:
    """A SAS token is soon replaced, and the catalogue stays the same."""
    return location.partition("?")[0] if location and "://" in location and is_blob(location) else location


def same_origin(one: tuple[str, ...] | list[str], other: tuple[str, ...] | list[str]) -> bool:
    return not set(one).isdisjoint(other)
