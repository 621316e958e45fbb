"""Ray's messages and workers' tracebacks, kept in the output so that they outlive the driver and its cluster."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.output import Output


@dataclass
class RayLog:
    """`path` is the local file that is written to. On a disk it is the output's own, and each run adds to it."""

    output: Output
    path: Path
    _uploaded_bytes: int = 0

    def upload(self, run_name: str) -> None:
        """In an object store, under the name of the run and as the latest."""
        if self.output.is_local or not self.path.exists() or self.path.stat().st_size == self._uploaded_bytes:
            return
        content = self.path.read_bytes()
        self.output.write(names.run_log(run_name), content)
        self.output.write(names.RAY_LOG, content)
        self._uploaded_bytes = len(content)


@contextmanager
def ray_log(output: Output) -> Iterator[RayLog]:
    if output.is_local:
        path = Path(output.url(names.RAY_LOG))
        path.parent.mkdir(exist_ok=True)
        yield RayLog(output, path)
        return
    with tempfile.TemporaryDirectory(prefix="prestomap-") as folder:
        yield RayLog(output, Path(folder, "ray.log"))
