"""Tasks in the test's own process, in place of Ray's, so that a test can watch every write and end a run at any."""

from contextlib import contextmanager

import pytest
from ray import cloudpickle

from prestomap.pipeline.runtime import actors, in_process, remote
from prestomap.pipeline.runtime.cluster import Cluster
from prestomap.pipeline.runtime.task import Ended, perform
from prestomap.pipeline.runtime.train import WorkerContext
from prestomap.pipeline.storage import versions
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.training import loop

CHANGES = ("write", "duplicate", "rename", "remove_file", "remove_folder")


class Killed(BaseException):
    pass


def sent(value):
    """As a worker would get it."""
    return cloudpickle.loads(cloudpickle.dumps(value))


def _ended(task, function, *arguments):
    try:
        return Ended(task, *sent(function(sent(task), *arguments)))
    except Exception as error:
        return Ended(task, {}, error=sent(error))


def _as_tasks(cluster, tasks, shared, demand, waiting):
    shared = sent(shared)
    return (_ended(task, perform, shared) for task in tasks)


def _with_all_values(cluster, tasks, values, gpu, waiting):
    return (_ended(task, lambda task: ({}, task.run(values))) for task in tasks)


def _through_actors(cluster, load, shared, tasks, most, waiting):
    return in_process.with_model(load, sent(shared), tasks)


@contextmanager
def without_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote, "as_tasks", _as_tasks)
        patch.setattr(remote, "with_all_values", _with_all_values)
        patch.setattr(actors, "through_actors", _through_actors)
        patch.setattr(loop, "on_workers", lambda run, work, workers, scratch: work(WorkerContext()))
        patch.setattr(Cluster, "connect", lambda self: None)
        patch.setattr(Cluster, "_nodes", lambda self: [{"CPU": 1}])
        patch.setattr(Cluster, "is_at_hand", True)
        patch.setattr(Cluster, "gpu", None)
        patch.setattr(in_process, "cores", lambda: 1)
        yield


@contextmanager
def killed_at(is_fatal):
    """`is_fatal(operation, url)` is asked before each change to an output. From the first yes, nothing more changes.

    To the files that is a kill: no handler gets to tidy up. It yields the list of the changes that were made.
    """
    made = []
    dead = []

    def guarded(operation, change, url_of):
        def guard(*arguments):
            if not getattr(arguments[0], "read_only", False):
                url = url_of(*arguments)
                if dead or is_fatal(operation, url):
                    dead.append(url)
                    raise Killed(url)
                made.append((operation, url))
            return change(*arguments)

        return guard

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(Output, name, guarded(name, getattr(Output, name), lambda output, file, *_: output.url(file)))
        patch.setattr(versions, "exchange", guarded("exchange", versions.exchange, lambda one, _: one))
        try:
            yield made
        except Killed:
            made.append(("killed", dead[0]))


def after(count):
    """For `killed_at`: at the change after so many."""
    seen = []

    def is_fatal(operation, url):
        seen.append(url)
        return len(seen) > count

    return is_fatal
