"""Files of an object store, fetched once and then read from this machine's disk."""

import mmap
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from prestomap.pipeline.grid import divide_up
from prestomap.pipeline.storage.output import Output

_READERS = 32


class LocalCopies:
    """They lie one after another in a file that has no name, so a worker that is killed leaves nothing behind."""

    def __init__(self, folder: Output) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it lasts as long as this object)
        self._places: dict[str, range] = {}
        self._end = 0
        self._lock = threading.Lock()

    def fetch(self, names: Iterable[str]) -> None:
        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(self._fetch, set(names) - set(self._places)))

    def view(self, name: str) -> mmap.mmap:
        """Of a file that has been fetched."""
        place = self._places[name]
        return mmap.mmap(self._file.fileno(), len(place), access=mmap.ACCESS_READ, offset=place.start)

    def _fetch(self, name: str) -> None:
        content = self._folder.read(name)
        if not content:
            raise FileNotFoundError(f"{self._folder.url(name)} is missing or empty")
        with self._lock:
            start = divide_up(self._end, mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
            self._file.seek(start)
            self._file.write(content)
            self._file.flush()
            self._end = start + len(content)
            self._places[name] = range(start, self._end)
