"""Summaries: what a worker found out about one block, saved so that nobody need go through its tiles again.

A summary can always be made anew. Before a record changes, any summary that vouches for it is withdrawn.
"""

from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel

from prestomap.pipeline.storage.output import Output


class Summary(BaseModel):
    """It holds for as long as the fingerprint of its `inputs` is the same. With none, it is not to be used again."""

    inputs: str = ""


AnySummary = TypeVar("AnySummary", bound=Summary)


@dataclass(frozen=True)
class Summaries:
    """Those of the records or searches in one `folder`."""

    output: Output
    folder: str

    def read(self, name: str, kind: type[AnySummary]) -> AnySummary | None:
        return self.output.load(self._file(name), kind.model_validate_json)

    def write(self, name: str, summary: Summary) -> None:
        self.output.write(self._file(name), summary.model_dump_json().encode())

    def remove(self, name: str) -> None:
        self.output.remove_file(self._file(name))

    def remove_all(self) -> None:
        self.output.remove_folder(f"{self.folder}/summaries")

    def _file(self, name: str) -> str:
        return f"{self.folder}/summaries/{name}.summary"
