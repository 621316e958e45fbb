"""The output folder, on a disk or in an object store. Names here are relative to it."""

import errno
import glob
import json
import logging
import os
import posixpath
import shutil
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from prestomap.models.errors import ModelError
from prestomap.pipeline.errors import JobError
from prestomap.pipeline.storage import names

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Parsed = TypeVar("Parsed")

FORMAT_VERSION = 2
_HARMLESS = {".DS_Store", "Thumbs.db", "lost+found", ".gitkeep"}
_REQUESTS_AT_ONCE = 16
_SECONDS_FOR_A_COPY = 300
_SECONDS_FOR_A_READER = 10
_STAGED = ".partial"
# Clients would ask a cloud's metadata address for credentials. On a cloud node, set the variable to allow that.
_NO_METADATA_ADDRESS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}
_CLIENT_OPTIONS: dict[str, dict[str, Any]] = {
    # With any more concurrency, s3fs asks for an object's size before every read.
    "s3": {"max_concurrency": 1, "config_kwargs": {"max_pool_connections": 64}},
    "gs": {"token": "google_default"},
    "az": {"anon": False},
}


def check_format(version: object, what: str) -> None:
    if not isinstance(version, int):
        raise JobError(f"{what} was not made by prestomap. Move it away, or choose another `output`.")
    if version > FORMAT_VERSION:
        raise JobError(f"{what} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade prestomap.")


def _is_beyond_the_end(error: Exception) -> bool:
    """s3fs turns the server's answer into an OSError. adlfs passes on the error of Azure's own client."""
    if isinstance(error, OSError):
        return error.errno == errno.EINVAL
    return getattr(error, "status_code", None) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while another process reads the target, which takes a moment."""
    deadline = time.monotonic() + _SECONDS_FOR_A_READER
    while True:
        try:
            source.replace(target)
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
        else:
            return


@dataclass(frozen=True)
class Output:
    """An absolute path, or an object store's URL. One that is `read_only` ignores every change."""

    root: str
    read_only: bool = False

    @property
    def is_local(self) -> bool:
        return "://" not in self.root

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        if self.is_local:
            return fsspec.filesystem("file", auto_mkdir=True)
        for variable, value in _NO_METADATA_ADDRESS.items():
            os.environ.setdefault(variable, value)
        scheme = self.root.partition("://")[0]
        try:
            return fsspec.filesystem(scheme, use_listings_cache=False, **_CLIENT_OPTIONS.get(scheme, {}))
        except ImportError:
            raise JobError(
                f"{self.root} needs a storage client. Install it: pip install 'prestomap[{scheme}]'."
            ) from None

    @classmethod
    def holding(cls, location: str) -> tuple["Output", str]:
        """The folder of a path or URL, and the name in it."""
        location = location.rstrip("/")
        folder, name = posixpath.split(location) if "://" in location else os.path.split(location)
        return cls(folder), name

    def below(self, name: str) -> "Output":
        return replace(self, root=self.url(name))

    def url(self, name: str = "") -> str:
        return f"{self.root.rstrip('/')}/{name}".rstrip("/")

    def path(self, name: str = "") -> str:
        """As the storage client spells it: without a scheme."""
        return self.url(name).rpartition("://")[2]

    def each(self, request: Callable[[Item], Parsed], items: Iterable[Item]) -> list[Parsed]:
        """A request for each item: several at once, where they would wait for a network."""
        if self.is_local:
            return [request(item) for item in items]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(request, items))

    def exists(self, name: str) -> bool:
        return bool(self.fs.exists(self.url(name)))

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """None if there is no such file. Of a range beyond its end there is nothing."""
        try:
            if self.is_local and start is None and end is None:  # Three times as quick, for a record.
                return Path(self.url(name)).read_bytes()
            return bytes(self.fs.cat_file(self.url(name), start=start, end=end))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:
            if start is not None and _is_beyond_the_end(error):
                return b""
            raise

    def size(self, name: str) -> int | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return int(self.fs.size(self.url(name)))
        return None

    def load(self, name: str, parse: Callable[[bytes], Parsed]) -> Parsed | None:
        """A file that can be made again. One that is damaged is named, and counts as missing."""
        content = self.read(name)
        if content is None:
            return None
        try:
            return parse(content)
        except (ValueError, ModelError):
            log.warning("%s is damaged, so it is not used.", self.url(name))
            return None

    def read_json(self, name: str) -> Any:
        return self.load(name, json.loads)

    def read_irreplaceable_json(self, name: str) -> Any:
        content = self.read(name)
        try:
            return None if content is None else json.loads(content)
        except ValueError:
            raise JobError(f"{self.url(name)} is damaged. Restore it, or delete it.") from None

    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all. Object stores see to that themselves."""
        if self.read_only:
            return
        if self.is_local:
            with self._staged(name) as staged:
                staged.write_bytes(content)
        else:
            self.fs.pipe_file(self.url(name), content)

    def write_json(self, name: str, content: object) -> None:
        self.write(name, json.dumps(content, indent=1, ensure_ascii=False, default=str).encode())

    def duplicate(self, source: str, target: str) -> None:
        """No byte passes through this process. On a disk the two names share one file, as none is ever changed."""
        if self.read_only:
            return
        if not self.is_local:
            self.fs.cp_file(self.url(source), self.url(target))
            self._wait_for_copy(target)
            return
        with self._staged(target) as staged:
            try:
                staged.hardlink_to(self.url(source))
            except OSError:  # Not every file system has links.
                shutil.copyfile(self.url(source), staged)

    def _wait_for_copy(self, name: str) -> None:
        """Azure may answer before it has copied. Until then the copy is empty, which no file of an output is."""
        deadline = time.monotonic() + _SECONDS_FOR_A_COPY
        while self.root.startswith("az://") and not self.size(name):
            if time.monotonic() > deadline:
                raise TimeoutError(f"The copy to {self.url(name)} has not ended")
            time.sleep(1)

    @contextmanager
    def _staged(self, name: str) -> Iterator[Path]:
        target = Path(self.url(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        staged = target.with_name(f"{target.name}.{uuid.uuid4().hex}{_STAGED}")
        try:
            yield staged
            _replace(staged, target)
        finally:
            staged.unlink(missing_ok=True)

    def rename(self, source: str, target: str) -> None:
        """Only on a disk: in an object store nothing is ever moved."""
        if not self.read_only:
            Path(self.url(target)).parent.mkdir(parents=True, exist_ok=True)
            Path(self.url(source)).rename(self.url(target))

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every whole file below a folder, by its name relative to that folder."""
        prefix = self.path(folder)
        return {
            path[len(prefix) + 1 :]: int(details["size"])
            for path, details in self.fs.find(prefix, detail=True).items()
            if not path.endswith((_STAGED, "/"))
        }

    def files(self, folder: str) -> list[str]:
        return list(self.sizes(folder))

    def children(self, folder: str = "") -> list[str]:
        try:
            paths = [path.rstrip("/") for path in self.fs.ls(self.url(folder), detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(posixpath.basename(path) for path in paths if path != self.path(folder))

    def remove_file(self, name: str) -> None:
        if not self.read_only:
            with suppress(FileNotFoundError):
                self.fs.rm_file(self.url(name))

    def remove_folder(self, name: str) -> None:
        if self.read_only:
            return
        if not self.is_local and glob.has_magic(self.url(name)):
            # The client would take the name for a pattern, and remove the folders that match it.
            self.each(self.remove_file, [f"{name}/{file}" for file in self.files(name)])
            return
        with suppress(FileNotFoundError):
            self.fs.rm(self.url(name), recursive=True)

    def format_version(self) -> int | None:
        """None for a new output, and 0 if its mark is damaged. Anything but a job's output is refused."""
        if self.fs.isfile(self.url()):
            raise JobError(f"The output {self.root} is a file. Name a new or empty folder.")
        marker = self.read_json(names.MARKER)
        if marker is not None:
            version: int = marker.get("format_version") if isinstance(marker, dict) else None  # type: ignore[assignment]
            check_format(version, self.url(names.MARKER))
            return version
        children = self.children()
        if names.MARKER in children or {names.RUNS, names.RECORDS, names.GRID} <= set(children):
            return 0
        others = [name for name in children if name not in _HARMLESS and not name.startswith(names.MARKER)]
        if others:
            raise JobError(
                f"The output {self.root} already holds something else ({', '.join(others[:3])}). "
                "Name a new or empty folder."
            )
        return None

    def mark(self, version: int = FORMAT_VERSION) -> None:
        """As prestomap's."""
        self.write_json(names.MARKER, {"format_version": version})


def read_file(location: str) -> bytes:
    """One that the job names, by its absolute path or URL."""
    folder, name = Output.holding(location)
    content = folder.read(name)
    if content is None:
        raise JobError(f"There is no file at {location}. Relative paths start at the job file.")
    return content
