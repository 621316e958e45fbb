"""The preparations that tasks for a model wait for."""

from collections.abc import Sequence
from typing import Any

import ray
from ray import ObjectRef

from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.remote import RETRIES
from prestomap.pipeline.runtime.task import Preparations, Task


class Supplier:
    """Starts each group's preparations once. Their parts go from worker to worker, each only to the task it is for."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._preparations: Preparations | None = None
        self._references: list[list[ObjectRef[Any]]] = []

    def parts(self, task: Task[Any, Any], shared: ObjectRef[Any]) -> list[ObjectRef[Any]]:
        if task.supply is None:
            return []
        if task.supply.preparations is not self._preparations:
            self._start(task.supply.preparations, shared)
        return [references[task.supply.part] for references in self._references]

    def _start(self, preparations: Preparations, shared: ObjectRef[Any]) -> None:
        """Where the job limits its workers, each waits for the end of an earlier one."""
        memory = self._cluster.worker_memory
        remote: Any = ray.remote(max_retries=RETRIES, memory=memory, num_returns=preparations.parts + 1)(_prepare)
        workers = self._cluster.settings.workers or len(preparations.tasks)
        self._preparations = preparations
        self._references = []
        for number, task in enumerate(preparations.tasks):
            earlier_end = self._references[number - workers][-1] if number >= workers else None
            self._references.append(remote.remote(task, shared, earlier_end))


def _prepare(task: Task[Any, Sequence[Any]], shared: Any, earlier_end: None) -> list[Any]:
    """The parts, and then a mark of its end."""
    return [*task.run(shared), None]
