"""How many requests all the processes of one machine may have open to one host.

Each open request holds the lock of a small file, which a process that dies gives back by itself.
"""

import getpass
import hashlib
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

# Refusals that come together have one cause, and halve the budget once.
_SECONDS_OF_ONE_REFUSAL = 1
_SECONDS_TO_RECOVER = 60
_SMALLEST_SHARE = 1 / 8
_SLOTS_TRIED = 8
_SECONDS_BETWEEN_TRIES = 0.01


class Budget:
    """It halves whenever the host throttles, and is whole again a minute later."""

    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        self._folder = folder
        self._shrunk = folder / "shrunk"
        self._turn = threading.Lock()
        self._thread = threading.local()

    @contextmanager
    def connection(self) -> Iterator[None]:
        """Wait until one is free. A thread that has one already, as when it is redirected, keeps to that."""
        if getattr(self._thread, "has_one", False):
            yield
            return
        with self._turn:
            slot = self._free_slot()
        self._thread.has_one = True
        try:
            yield
        finally:
            self._thread.has_one = False
            slot.release()

    def allowed(self) -> int:
        shrunk_to, seconds_ago = self._last_refusal()
        regained = self.size * seconds_ago / _SECONDS_TO_RECOVER
        return min(self.size, max(1, int(shrunk_to + regained)))

    def shrink(self) -> None:
        _, seconds_ago = self._last_refusal()
        if seconds_ago >= _SECONDS_OF_ONE_REFUSAL:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._shrunk.write_text(str(max(self.allowed() / 2, self.size * _SMALLEST_SHARE)))

    def _last_refusal(self) -> tuple[float, float]:
        """The size that it left, and how many seconds ago that was."""
        try:
            return float(self._shrunk.read_text()), time.time() - self._shrunk.stat().st_mtime
        except (FileNotFoundError, ValueError):  # It is empty while another process writes it.
            return self.size, _SECONDS_TO_RECOVER

    def _free_slot(self) -> BaseFileLock:
        while True:
            allowed = self.allowed()
            for number in random.sample(range(allowed), min(allowed, _SLOTS_TRIED)):
                slot = FileLock(self._folder / str(number))
                try:
                    slot.acquire(blocking=False)
                except Timeout:
                    continue
                return slot
            time.sleep(_SECONDS_BETWEEN_TRIES)


@cache
def budget_of(host: str, size: int) -> Budget:
    name = hashlib.sha256(host.encode()).hexdigest()[:16]
    return Budget(Path(tempfile.gettempdir(), f"prestomap-connections-{_user()}", name), size)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return "unnamed"
