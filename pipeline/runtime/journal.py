"""The account that each run leaves in `runs/`. It is kept current while the run lives, and `status` reads it."""

import platform
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from prestomap.pipeline.errors import UnfinishedError
from prestomap.pipeline.job.public import public_job
from prestomap.pipeline.runtime import progress
from prestomap.pipeline.runtime.ray_log import RayLog
from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.storage import names
from prestomap.pipeline.storage.lock import BEAT_SECONDS, this_process
from prestomap.pipeline.storage.output import FORMAT_VERSION, Output
from prestomap.stac.privacy import redact

_PACKAGES = ("prestomap", "torch", "ray", "numpy", "zarr", "rasterio", "scikit-learn")


class Journal:
    """`stale` is why the published maps are not current, if the run has found that they are not."""

    def __init__(self, run: Run, command: str, log: RayLog) -> None:
        began = datetime.now(UTC)
        versions = {package: metadata.version(package) for package in _PACKAGES}
        self.stale: str | None = None
        self._run = run
        self._log = log
        self._name = f"{began:%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:6]}"
        self._tallies: dict[str, progress.Tally] = {}
        self._heading = {
            "format_version": FORMAT_VERSION,
            "command": command,
            "began": began,
            "process": this_process(),
            "versions": {"python": platform.python_version()} | versions,
            "job": public_job(run.job),
        }

    def save(self, state: str = "running", error: str | None = None) -> None:
        account = self._heading | {
            "state": state,
            "error": error,
            "stale": self.stale,
            "updated": datetime.now(UTC),
            "progress": {step: tally.figures() for step, tally in self._tallies.copy().items()},
            "weights": self._run.encoder,
            "stages": self._run.stages(),
            "failures": self._run.failures(),
            "warnings": self._run.result.warnings,
        }
        self._run.output.write_json(f"{names.RUNS}/{self._name}.json", account)
        self._log.upload(self._name)

    @contextmanager
    def kept(self) -> Iterator["Journal"]:
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(BEAT_SECONDS):
                with suppress(Exception):  # The next beat will do, and the work itself reports a store that stays away.
                    self.save()

        self.save()
        self._run.save_journal = self.save
        token = progress.watcher.set(self._watch)
        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        ending: BaseException | None = None
        try:
            yield self
        except BaseException as error:
            ending = error
            raise
        finally:
            progress.watcher.reset(token)
            stop.set()
            heart.join()
            with suppress(OSError):  # On a full disk the cause is worth more than this.
                self.save(_state_after(ending), redact(ending) if isinstance(ending, Exception) else None)

    def _watch(self, tally: progress.Tally, changes: dict[str, int]) -> None:
        self._tallies[tally.stage] = tally
        for outcome, units in changes.items():
            self._run.cluster.count(tally.stage, outcome, max(0, int(units)))


def _state_after(error: BaseException | None) -> str:
    if error is None:
        return "complete"
    if isinstance(error, UnfinishedError):
        return "unfinished"
    return "failed" if isinstance(error, Exception) else "interrupted"


def past_runs(output: Output) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one's file and account, from the latest back. A damaged one is passed over."""
    for name in reversed(output.children(names.RUNS)):
        account = output.read_json(f"{names.RUNS}/{name}") if name.endswith(".json") else None
        if account:
            yield f"{names.RUNS}/{name}", account
