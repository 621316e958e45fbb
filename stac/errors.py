"""What this package raises. No message holds a credential."""

from prestomap.errors import PrestomapError
from prestomap.stac.privacy import redact

GONE = (404, 410)
REFUSED = (401, 403)


def advice_if_refused(status: int | None) -> str:
    """The end of a message about an HTTP status, without a full stop."""
    if status not in REFUSED:
        return ""
    return ". If it needs a SAS token or keys, check that they are given, may read it, and have not expired"


class SourceError(PrestomapError):
    """A source cannot be used as it is set up. Trying again will not help, so this stops a job."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class ReadError(SourceError):
    """A file or service did not answer in spite of retries. This fails only the work that needed it.

    `status` is the HTTP status, if there was one. A missing local file has 404 too. `scene` is the id of the scene
    that was being read, if one was.
    """

    def __init__(self, message: str, status: int | None = None, scene: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.scene = scene

    @property
    def is_gone(self) -> bool:
        """Whether the file does not exist, so that trying again will not help."""
        return self.status in GONE

    @property
    def is_for_good(self) -> bool:
        """Whether the file is gone or unusable, so that a composite can only do without its scene."""
        return self.is_gone


class BadFileError(ReadError):
    """A file can be fetched, and is not what its item says."""

    @property
    def is_for_good(self) -> bool:
        return True


class UnusableItemError(SourceError):
    """One item cannot be harmonised. It is left out, and listed with this reason."""
