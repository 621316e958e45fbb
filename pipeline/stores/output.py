"""The output folder: whose it is, and small files in it. Names here are relative to it."""

import json
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import filelock
import fsspec

from prestomap.pipeline.errors import JobError

FORMAT_VERSION = 1
_MARKER = "prestomap.json"
_MOVE = "move.json"
_LOCK = ".lock"
_HARMLESS = {".DS_Store", "Thumbs.db", "lost+found", ".gitkeep", _LOCK}


def check_format(version: object, what: str) -> None:
    if not isinstance(version, int):
        raise JobError(f"{what} was not made by prestomap. Move it away, or choose another `output`.")
    if version > FORMAT_VERSION:
        raise JobError(f"{what} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade prestomap.")


@dataclass(frozen=True)
class Output:
    """An absolute path, or an object store's URL."""

    root: str

    @property
    def is_local(self) -> bool:
        return "://" not in self.root

    @property
    def fs(self) -> fsspec.AbstractFileSystem:
        if self.is_local:
            return fsspec.filesystem("file", auto_mkdir=True)
        scheme = self.root.partition("://")[0]
        try:
            return fsspec.filesystem(scheme, use_listings_cache=False)
        except ImportError:
            package = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}[scheme]
            raise JobError(f"The output {self.root} needs the package {package}. Install it.") from None

    def url(self, name: str = "") -> str:
        return f"{self.root.rstrip('/')}/{name}".rstrip("/")

    def exists(self, name: str) -> bool:
        return bool(self.fs.exists(self.url(name)))

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self.fs.cat_file(self.url(name)))
        return None

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name) or "null")
        except ValueError:
            raise JobError(f"{self.url(name)} is damaged. Restore it, or delete it.") from None

    def write(self, name: str, content: bytes) -> None:
        """Whole or not at all. Object stores see to that themselves."""
        target = self.url(name)
        staged = f"{target}.{uuid.uuid4().hex}.partial" if self.is_local else target
        self.fs.pipe_file(staged, content)
        if staged != target:
            self.fs.mv(staged, target)

    def write_json(self, name: str, content: object) -> None:
        self.write(name, json.dumps(content, indent=1, ensure_ascii=False, default=str).encode())

    def files(self, folder: str) -> list[str]:
        """Every whole file below a folder, relative to that folder."""
        prefix = self.fs._strip_protocol(self.url(folder))
        return [path[len(prefix) + 1 :] for path in self.fs.find(prefix) if not path.endswith((".partial", "/"))]

    def children(self, folder: str = "") -> list[str]:
        if not self.fs.isdir(self.url(folder)):
            return []
        return sorted(posixpath.basename(path.rstrip("/")) for path in self.fs.ls(self.url(folder), detail=False))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            if self.fs.isdir(self.url(name)):
                self.fs.rm(self.url(name), recursive=True)
            else:
                self.fs.rm_file(self.url(name))

    def move_file(self, source: str, target: str) -> None:
        if self.is_local:
            self.fs.mv(self.url(source), self.url(target))
        else:
            self.fs.cp_file(self.url(source), self.url(target))
            self.fs.rm_file(self.url(source))

    def move_folder(self, source: str, target: str) -> None:
        """Rename a folder. Where that takes many steps, the next `claim` finishes an interrupted move."""
        if self.is_local and not self.exists(target):
            self.fs.mv(self.url(source), self.url(target))
            return
        self.write_json(_MOVE, [source, target])
        for name in self.files(source):
            self.move_file(f"{source}/{name}", f"{target}/{name}")
        self.remove(source)
        self.remove(_MOVE)

    def check(self) -> None:
        """Refuse an output that holds anything but a prestomap job. Nothing is written."""
        if self.fs.isfile(self.url()):
            raise JobError(f"The output {self.root} is a file. Name a new or empty folder.")
        if (marker := self.read_json(_MARKER)) is not None:
            check_format(marker.get("format_version") if isinstance(marker, dict) else None, self.url(_MARKER))
        elif others := [name for name in self.children() if name not in _HARMLESS and not name.startswith(_MARKER)]:
            raise JobError(
                f"The output {self.root} already holds something else ({', '.join(others[:3])}). "
                "Name a new or empty folder."
            )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Make the output ours, and keep other runs on this machine out of it."""
        self.check()
        if not self.exists(_MARKER):
            self.write_json(_MARKER, {"format_version": FORMAT_VERSION})
        lock = filelock.FileLock(self.url(_LOCK), blocking=False)
        try:
            if self.is_local:
                lock.acquire()
        except filelock.Timeout:
            raise JobError(f"Another run is working in {self.root}. Wait for it, or stop it.") from None
        try:
            if move := self.read_json(_MOVE):
                self.move_folder(*move)
            yield
        finally:
            lock.release()
