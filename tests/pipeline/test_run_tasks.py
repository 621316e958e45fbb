"""What every stage gets from `run_tasks`."""

import logging
import os
from dataclasses import dataclass

import pytest

from prestomap import pipeline
from prestomap.pipeline.runtime import remote
from prestomap.pipeline.runtime.run_tasks import MOST_FAILURES_IN_A_ROW, Step, run_tasks
from prestomap.pipeline.runtime.task import Batch, ModelTask, Task
from prestomap.pipeline.storage.provenance import Provenance
from prestomap.pipeline.storage.records import Records
from tests.support.jobs import bare_run

pytestmark = pytest.mark.usefixtures("ray_cluster")


def task_types():
    """Made here, so that they are sent to workers whole."""

    @dataclass(frozen=True)
    class Square(Task):
        number: int

        def describe(self, result):
            return f"square {self.number}"

        def run(self, failing):
            if self.number in failing:
                raise PermissionError("the bucket is closed")
            self.recorded.save(f"squares/{self.number}", str(self.number**2).encode())

    @dataclass(frozen=True)
    class Deadly(ModelTask):
        number: int

        def describe(self, result):
            return f"tile {self.number}"

        def read(self, shared, supplied):
            return self.number

        def compute(self, model, number):
            return os._exit(1) if number == 3 else model * number

        def write(self, shared, product):
            self.recorded.save(f"products/{self.number}", str(product).encode())

    @dataclass(frozen=True)
    class Numbers(Batch):
        kind: type
        records: Records

        def tasks(self, shared):
            wanted = Provenance.of({"the setting": 1})
            return (self.kind(number, results=self.records.expect(str(number), wanted)) for number in self.pieces)

    return Square, Deadly, Numbers


Square, Deadly, Numbers = task_types()


def tasks_of(kind, run, count, setting=1):
    records = Records(run.output, "records/test")
    provenance = Provenance.of({"the setting": setting})
    return [kind(number, results=records.expect(str(number), provenance)) for number in range(count)]


def squares(folder, count, failing=(), may_fail=True, setting=1):
    with bare_run(folder) as run:
        step = Step("square", count, "numbers", "square", may_fail)
        run_tasks(run, step, tasks_of(Square, run, count, setting), set(failing))
        return run.outcome("square")


def test_only_what_failed_or_changed_is_done_again(tmp_path):
    first = squares(tmp_path, 5, failing=[2])
    assert (first.made, first.failed, first.failures) == (4, 1, {"square 2": "PermissionError: the bucket is closed"})
    with bare_run(tmp_path) as run:
        assert tasks_of(Square, run, 5)[2].results.stale() == {"": "PermissionError: the bucket is closed"}
        assert tasks_of(Square, run, 5, setting=2)[0].results.stale() == {"": "the setting changed"}
    second = squares(tmp_path, 5)
    assert (second.made, second.kept) == (1, 4)
    assert [(tmp_path / f"squares/{number}").read_text() for number in range(5)] == ["0", "1", "4", "9", "16"]
    assert squares(tmp_path, 5, setting=2).made == 5


def test_a_step_that_may_not_fail_ends_at_its_first_failure_with_the_cause(tmp_path):
    with pytest.raises(pipeline.UnfinishedError, match="square 1 failed: PermissionError: the bucket is closed"):
        squares(tmp_path, 3, failing=[1], may_fail=False)


def test_a_run_in_which_everything_fails_stops_early_with_the_cause(tmp_path):
    with pytest.raises(pipeline.UnfinishedError, match=r"tasks in a row failed: .*the bucket is closed"):
        squares(tmp_path, 1000, failing=range(1000))
    assert len(list(tmp_path.glob("records/test/*"))) == MOST_FAILURES_IN_A_ROW


def test_many_failures_among_successes_do_not_stop_a_run(tmp_path):
    count = 3 * MOST_FAILURES_IN_A_ROW
    assert squares(tmp_path, count, failing=range(0, count, 2)).made == count // 2


def test_a_task_that_kills_every_actor_is_set_aside_and_the_rest_are_done(tmp_path):
    with bare_run(tmp_path) as run:
        step = Step("double", 8, "tiles", "double", may_fail=True)
        run_tasks(run, step, tasks_of(Deadly, run, 8), load=lambda *_: 2)
    assert list(run.outcome("double").failures) == ["tile 3"]
    assert {int(path.read_text()) for path in tmp_path.glob("products/*")} == {0, 2, 4, 8, 10, 12, 14}


def in_batches(kind, run):
    return [Numbers(range(first, first + 4), [1] * 4, kind, Records(run.output, "records/test")) for first in (0, 4, 8)]


def test_a_failure_in_a_batch_is_that_of_its_own_task_alone(tmp_path):
    with bare_run(tmp_path) as run:
        run_tasks(run, Step("square", 12, "numbers", "square", may_fail=True), in_batches(Square, run), {5})
    outcome = run.outcome("square")
    assert (outcome.made, outcome.failures) == (11, {"square 5": "PermissionError: the bucket is closed"})
    assert {int(path.name) for path in tmp_path.glob("squares/*")} == set(range(12)) - {5}


@pytest.mark.slow
def test_so_is_the_death_of_an_actor(tmp_path):
    with bare_run(tmp_path) as run:
        run_tasks(run, Step("double", 12, "tiles", "double", may_fail=True), in_batches(Deadly, run), load=lambda *_: 2)
    assert (run.outcome("double").made, list(run.outcome("double").failures)) == (11, ["tile 3"])
    assert {int(path.name) for path in tmp_path.glob("products/*")} == set(range(12)) - {3}


def test_a_step_that_no_node_can_hold_says_what_it_waits_for(tmp_path, monkeypatch):
    class Heard(logging.Handler):
        def emit(self, record):
            raise InterruptedError(record.getMessage())

    monkeypatch.setattr(remote, "_SECONDS_BETWEEN_LOOKS", 0.1)
    monkeypatch.setattr(logging.getLogger("prestomap"), "handlers", [Heard(logging.WARNING)])
    with bare_run(tmp_path) as run, pytest.raises(InterruptedError, match="waiting for 64 CPU; the cluster has 2 CPU"):
        run_tasks(run, Step("square", 1, "numbers", cpus=64), tasks_of(Square, run, 1), set())
