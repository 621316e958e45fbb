"""Checking stored files, and deleting what is no longer wanted. On a large output workers do it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from prestomap.pipeline.runtime.run import Run
from prestomap.pipeline.runtime.run_tasks import Step, Work, run_tasks
from prestomap.pipeline.runtime.task import Task
from prestomap.pipeline.storage import verify
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.storage.records import Loss, Records
from prestomap.pipeline.storage.versions import Versions

log = logging.getLogger(__name__)

_LOSSES_NAMED = 10
_RECORDS_IN_A_TASK = 16


@dataclass(frozen=True)
class _VerifyTask(Task[None, list[Loss]]):
    records: Records
    keys: Sequence[str]

    def describe(self, result: str) -> str:
        return f"The check of {self.records.folder}/{self.keys[0]}"

    def run(self, shared: None) -> list[Loss]:
        return [loss for key in self.keys for loss in verify.losses_by_content(self.records, key)]


@dataclass(frozen=True)
class _DeleteTask(Task[Output, None]):
    folder: str

    def describe(self, result: str) -> str:
        return f"Deleting {self.folder}"

    def run(self, shared: Output) -> None:
        shared.remove_folder(self.folder)


def quick_losses(run: Run) -> list[Loss]:
    """Of a small output. In a large one, losses are met as files are read."""
    if not run.is_small:
        return []
    in_use = verify.all_records(run.output, str(run.job.period))
    return [loss for records in in_use for loss in verify.quick_losses(records)]


def all_losses(run: Run) -> list[Loss]:
    """From the content of every file that a record lists. Summaries are made anew, as a record may be lost."""
    every = list(verify.all_records(run.output))
    for records in every:
        records.summaries.remove_all()
    return _losses_in(run, [(records, "") for records in every])


def losses_beside(run: Run, loss: Loss) -> list[Loss]:
    """Files are seldom lost alone, so those of the records in the same folder are read."""
    return _losses_in(run, [(loss.records, loss.key.rpartition("/")[0])])


def _losses_in(run: Run, folders: Sequence[tuple[Records, str]]) -> list[Loss]:
    tasks = []
    for records, folder in folders:
        keys = records.keys(folder)
        starts = range(0, len(keys), _RECORDS_IN_A_TASK)
        tasks += [_VerifyTask(records, keys[start : start + _RECORDS_IN_A_TASK]) for start in starts]
    losses: list[Loss] = []
    step = Step("verify", len(tasks), "batches of files", work=Work.FILES if run.output.is_local else Work.SERIES)
    run_tasks(run, step, tasks, collect=lambda _, lost: losses.extend(lost))
    return losses


def record_losses(losses: Sequence[Loss]) -> None:
    for summaries in {loss.records.summaries for loss in losses}:
        summaries.remove_all()
    for loss in losses:
        loss.record()
    for loss in losses[:_LOSSES_NAMED]:
        log.warning("%s. It is made again when a run needs it.", loss)
    if len(losses) > _LOSSES_NAMED:
        log.warning("%d more files are lost too.", len(losses) - _LOSSES_NAMED)


def delete_folders(run: Run, folders: Sequence[str]) -> None:
    if folders:
        step = Step("delete", len(folders), "folders", quiet=True, work=Work.FILES)
        run_tasks(run, step, map(_DeleteTask, folders), run.output)


def delete_discarded(run: Run, versions: Versions) -> None:
    """The records go last, so that a reader never takes a deleted shard for one that has no data."""
    for version in versions.discarded():
        store = versions.open(version)
        if store:
            delete_folders(run, [f"{store.folder.name}/{zone.name}" for zone in store.zones])
            run.output.remove_folder(store.folder.name)
            delete_folders(run, [f"{store.records.folder}/{zone.name}" for zone in store.zones])
        versions.delete(version)
