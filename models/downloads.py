"""Files that are fetched once, pinned by commit and checksum."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import pooch

from prestomap.models.cache import cache_folder
from prestomap.models.errors import ModelError

DATA_VARIABLE = "PRESTOMAP_DATA"


@dataclass(frozen=True)
class Download:
    """A pinned file. `name` is its place under `PRESTOMAP_DATA` and in the user's cache."""

    name: str
    url: str
    sha256: str

    def fetch(self) -> Path:
        """The verified file: from `PRESTOMAP_DATA`, else from the cache, else downloaded into the cache."""
        folder = os.environ.get(DATA_VARIABLE)
        if folder and Path(folder, self.name).is_file():
            return self._verified(Path(folder, self.name))
        return self._downloaded()

    def _verified(self, file: Path) -> Path:
        sha256 = pooch.file_hash(file)
        if sha256 != self.sha256:
            raise ModelError(
                f"{file} is corrupt: its SHA-256 is {sha256}, not {self.sha256}. Replace it with {self.url}."
            )
        return file

    def _downloaded(self) -> Path:
        cached = Path(cache_folder(), self.name)
        pooch.get_logger().setLevel(logging.WARNING)
        try:
            downloader = pooch.HTTPDownloader(timeout=30)
            return Path(pooch.retrieve(self.url, self.sha256, cached.name, cached.parent, downloader=downloader))
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise ModelError(
                f"Could not download {self.url} ({cause}). Try again, or fetch it elsewhere, save it as "
                f"FOLDER/{self.name} and set {DATA_VARIABLE}=FOLDER."
            ) from error
