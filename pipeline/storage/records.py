"""Records: for each task, which results it has made, from what, and in which files. One is written after its data."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from time import monotonic
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from prestomap.models.errors import ModelError
from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.storage.output import Output, Parsed
from prestomap.pipeline.storage.provenance import Provenance, why_stale
from prestomap.pipeline.storage.summaries import Summaries

# The name of the result of a task that has only one.
SOLE = ""


class File(NamedTuple):
    """Either is None where it is not known, as while the file is being replaced."""

    size: int | None = None
    checksum: int | None = None

    @classmethod
    def of(cls, content: bytes) -> "File":
        return cls(len(content), zlib.crc32(content))

    def fault(self, size: int | None, content: bytes | None = None) -> str | None:
        """What is wrong with a stored file of this size (None if there is none) and, if it was read, this content."""
        if size is None:
            return "is missing"
        if size == 0:
            return "is empty"
        if self.size is not None and size != self.size:
            return f"has {size:,} bytes in place of {self.size:,}"
        if content is not None and self.checksum not in (None, zlib.crc32(content)):
            return "is damaged"
        return None


class Entry(BaseModel):
    """A finished result. Several can share a file. Where a result has no data at all, there is no file."""

    provenance: Provenance
    files: list[str] = Field(default_factory=list)
    details: dict[str, Any] = Field(default_factory=dict)


class Record(BaseModel):
    """`problems` has, for a result that failed or was lost, the cause."""

    entries: dict[str, Entry] = Field(default_factory=dict)
    files: dict[str, File] = Field(default_factory=dict)
    problems: dict[str, str] = Field(default_factory=dict)
    time: str = ""
    seconds: float = 0

    def why_stale(self, name: str, wanted: Provenance) -> str | None:
        entry = self.entries.get(name)
        reason = why_stale(entry.provenance if entry else None, wanted)
        return reason and self.problems.get(name, reason)

    def withdraw(self, names: Collection[str]) -> None:
        """Before their files change. What those hold of other results stays valid, but no longer has a known size."""
        changing = {file for name in names if name in self.entries for file in self.entries.pop(name).files}
        shared = {file for entry in self.entries.values() for file in entry.files}
        for file in changing & self.files.keys():
            if file in shared:
                self.files[file] = File()
            else:
                del self.files[file]

    def lose(self, file: str, cause: str) -> None:
        names = [name for name, entry in self.entries.items() if file in entry.files]
        self.withdraw(names)
        self.problems |= dict.fromkeys(names, cause)


@dataclass(frozen=True)
class Records:
    """The records in one `folder` of an output. The files that they list are below `data`, by default the output."""

    output: Output
    folder: str
    data: str = ""

    @property
    def summaries(self) -> Summaries:
        return Summaries(self.output, self.folder)

    def data_name(self, file: str) -> str:
        return f"{self.data}/{file}".lstrip("/")

    def read(self, key: str) -> Record:
        return self.output.load(f"{self.folder}/{key}.json", Record.model_validate_json) or Record()

    def write(self, key: str, record: Record) -> None:
        self.output.write(f"{self.folder}/{key}.json", record.model_dump_json().encode())

    def remove(self, key: str) -> None:
        """A record, and then its files."""
        files = self.read(key).files
        self.output.remove_file(f"{self.folder}/{key}.json")
        self.output.each(self.output.remove_file, map(self.data_name, files))

    def keys(self, below: str = "") -> list[str]:
        files = self.output.files(f"{self.folder}/{below}")
        return [f"{below}/{file}".lstrip("/").removesuffix(".json") for file in files if file.endswith(".json")]

    def expect(self, key: str, wanted: Provenance | Mapping[str, Provenance]) -> "TaskResults":
        return TaskResults(self, key, {SOLE: wanted} if isinstance(wanted, Provenance) else wanted, self.read(key))

    def load(self, key: str, file: str, parse: Callable[[bytes], Parsed]) -> Parsed:
        """A file that the record is known to list. The record's other files must be there too."""
        for other, written in self.read(key).files.items():
            fault = written.fault(self.output.size(self.data_name(other))) if other != file else None
            if fault:
                raise LostFileError.of(Loss(self, key, other, fault))
        content = self.output.read(self.data_name(file))
        if not content:
            raise LostFileError.of(Loss(self, key, file, "is missing" if content is None else "is empty"))
        try:
            return parse(content)
        except (ValueError, ModelError, zlib.error):
            raise LostFileError.of(Loss(self, key, file, "is damaged")) from None


@dataclass(frozen=True)
class Loss:
    """A file that a record lists, and that is no longer as it was written."""

    records: Records
    key: str
    file: str
    fault: str

    def __str__(self) -> str:
        return f"{self.records.output.url(self.records.data_name(self.file))} {self.fault}"

    def record(self) -> None:
        """Withdraw the results that were in it, so that they are made again. Its records' summaries must go first."""
        record = self.records.read(self.key)
        record.lose(self.file, str(self))
        self.records.write(self.key, record)


class LostFileError(UnfinishedError):
    """A read has met a `Loss`. A run makes the file again."""

    loss: Loss

    @classmethod
    def of(cls, loss: Loss) -> "LostFileError":
        error = cls(f"{loss}. To make it again, run its job with --verify.")
        error.loss = loss
        return error


@dataclass
class TaskResults:
    """The results that a task is to leave, by name, and its record as it stands."""

    records: Records
    key: str
    wanted: Mapping[str, Provenance]
    record: Record
    failures: dict[str, BaseException] = field(default_factory=dict)

    def stale(self) -> dict[str, str]:
        """Why each of them must be made that must."""
        reasons = {name: self.record.why_stale(name, provenance) for name, provenance in self.wanted.items()}
        return {name: reason for name, reason in reasons.items() if reason}

    def save(self, file: str, content: bytes) -> None:
        """A sole result that is one file."""
        with self.writing() as writer:
            writer.write(file, content)

    def reread(self) -> None:
        self.record = self.records.read(self.key)

    @contextmanager
    def writing(self, names: Collection[str] = (SOLE,), began: float | None = None) -> Iterator["Writer"]:
        """Withdraw these results before their data changes, and record them after it has."""
        began = began or monotonic()
        if self.record.entries.keys() & names:
            self.record.withdraw(names)
            self.records.write(self.key, self.record)
        writer = Writer(self.records, self.record, {name: Entry(provenance=self.wanted[name]) for name in names})
        yield writer
        self.record.entries |= writer.entries
        self.record.problems = {name: cause for name, cause in self.record.problems.items() if name not in names}
        self.record.time = datetime.now(UTC).isoformat(timespec="seconds")
        self.record.seconds = round(monotonic() - began, 3)
        self.records.write(self.key, self.record)

    def record_problems(self, causes: Mapping[str, str]) -> None:
        record = self.records.read(self.key)  # A worker may have changed it.
        record.problems |= causes
        self.records.write(self.key, record)


@dataclass(frozen=True)
class Writer:
    """Data is written through this, so that its record lists it."""

    records: Records
    record: Record
    entries: dict[str, Entry]

    def details(self, name: str = SOLE) -> dict[str, Any]:
        return self.entries[name].details

    def write(self, file: str, content: bytes | None, names: Collection[str] = (SOLE,)) -> None:
        """A file of these results. With None they have no data for it, and an earlier one is removed."""
        if content is None:
            self.records.output.remove_file(self.records.data_name(file))
        else:
            self.records.output.write(self.records.data_name(file), content)
        self.note(file, None if content is None else File.of(content), names)

    def note(self, file: str, written: File | None, names: Collection[str] = (SOLE,)) -> None:
        """A file that was put in place in another way."""
        for name in names:
            self.entries[name].files.append(file)
        if written is None:
            self.record.files.pop(file, None)
        else:
            self.record.files[file] = written
