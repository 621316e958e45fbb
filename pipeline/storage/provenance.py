"""What a result was made from, and the one test of whether it is current."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from prestomap.pipeline.fingerprint import fingerprint

REDONE = "`--redo`"
_VERSION = "the release's way of making it"


@dataclass(frozen=True)
class Provenance:
    """`fingerprint` covers all that went into a result. `parts` has one for each input, to tell which has changed."""

    fingerprint: str
    parts: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        inputs: Mapping[str, object],
        version: int = 1,
        redone: str | None = None,
        optional: Mapping[str, object] | None = None,
    ) -> "Provenance":
        """
        Args:
            inputs: Settings, and the content or stamp of each input. The keys are the words that a user is shown.
            version: Of the stage. It is raised when a release makes other results from the same inputs.
            redone: The mark of the last `--redo` of this work.
            optional: Inputs that count only if they are not None, so that a new one leaves stored results current.
        """
        further = {_VERSION: version if version > 1 else None, REDONE: redone, **(optional or {})}
        given = {name: value for name, value in further.items() if value is not None}
        parts = {name: _part(value) for name, value in {**inputs, **given}.items()}
        return cls(fingerprint(*inputs.values(), *given.items()), parts)

    def changed_since(self, stored: "Provenance") -> list[str]:
        names = dict.fromkeys([*self.parts, *stored.parts])
        return [name for name in names if self.parts.get(name) != stored.parts.get(name)]


def _part(value: object) -> str:
    return _part_of_text(value) if isinstance(value, str | None) else fingerprint(value)[:8]


@lru_cache(maxsize=256)
def _part_of_text(text: str | None) -> str:
    """Tile after tile has the same sensor or model."""
    return fingerprint(text)[:8]


def why_stale(stored: Provenance | None, wanted: Provenance) -> str | None:
    """None if a stored result is current."""
    if stored is None:
        return "it has not been made"
    if stored.fingerprint == wanted.fingerprint:
        return None
    changed = wanted.changed_since(stored) if stored.parts else []
    if REDONE in changed:
        return f"{REDONE} asked for it"
    return f"{' and '.join(changed) or 'its inputs'} changed"
