"""Tasks in the driver's own process, for work that would be over before Ray had started."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import joblib
from threadpoolctl import threadpool_limits

from prestomap.pipeline.runtime.task import (
    MOST_THREADS,
    Ended,
    Failures,
    Hardware,
    Load,
    Preparations,
    Supply,
    Task,
    perform,
    perform_with_model,
)


def cores() -> int:
    """Within any limit of the container."""
    return min(int(joblib.cpu_count()), MOST_THREADS)


def in_turn(tasks: Iterator[Task[Any, Any]], shared: Any) -> Generator[Ended, None, None]:
    """With one thread for matrix products, as on a worker, so that a head is the same wherever it is fitted."""
    with threadpool_limits(1, "blas"):
        for task in tasks:
            yield _ended(task, partial(perform, shared=shared))


def in_threads(tasks: Iterator[Task[Any, Any]], shared: Any, cpus: float) -> Generator[Ended, None, None]:
    pool = ThreadPoolExecutor(int(cores() / cpus))
    try:
        yield from pool.map(lambda task: _ended(task, partial(perform, shared=shared)), tasks)
    finally:
        pool.shutdown(cancel_futures=True)


def with_model(load: Load, shared: Any, tasks: Iterator[Any]) -> Generator[Ended, None, None]:
    """The model has all the cores."""
    with threads_restored():
        model = load(shared, Hardware(cores()))
        latest: dict[Preparations, list[Sequence[Any]]] = {}

        def supplied(supply: Supply) -> list[Any]:
            if supply.preparations not in latest:
                latest.clear()
                with ThreadPoolExecutor(cores()) as pool:
                    latest[supply.preparations] = list(
                        pool.map(lambda task: task.run(shared), supply.preparations.tasks)
                    )
            return [parts[supply.part] for parts in latest[supply.preparations]]

        def work(task: Task[Any, Any]) -> tuple[Failures, None]:
            perform_with_model(task, shared, supplied(task.supply) if task.supply else [], model, nullcontext())
            return {}, None

        for task in tasks:
            yield _ended(task, work)


@contextmanager
def threads_restored() -> Iterator[None]:
    """Loading a model sets the process's threads, and the process has other work after it."""
    import torch

    threads = torch.get_num_threads()
    try:
        with threadpool_limits():
            yield
    finally:
        torch.set_num_threads(threads)


def _ended(task: Task[Any, Any], work: Callable[[Any], tuple[Failures, Any]]) -> Ended:
    try:
        return Ended(task, *work(_copy(task)))
    except Exception as error:
        return Ended(task, {}, error=error)


def _copy(task: Task[Any, Any]) -> Task[Any, Any]:
    """With a record of its own, as on a worker."""
    return replace(task, results=deepcopy(task.results))
