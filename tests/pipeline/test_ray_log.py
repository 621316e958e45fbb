"""Workers' tracebacks go to the output's log, and not to the user."""

import subprocess
import sys

import pytest

from prestomap.pipeline.runtime import journal
from prestomap.pipeline.runtime.ray_log import ray_log
from prestomap.pipeline.storage.output import Output
from tests.support import storage
from tests.support.commands import own_environment, until
from tests.support.jobs import bare_run

_FAILING_JOB = """
import sys
from prestomap import pipeline
from prestomap.models import Encoder

class Broken(Encoder):
    width = 2
    fingerprint = lambda self: "broken"
    embed = lambda self, series: 1 / 0

job = pipeline.load_job(sys.argv[1])
try:
    pipeline.fit(job.model_copy(update={"model": job.model.model_copy(update={"encoder": Broken()})}))
except pipeline.UnfinishedError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_workers_traceback_is_in_the_log_and_not_on_the_screen(farm, tmp_path):
    command = [sys.executable, "-c", _FAILING_JOB, str(farm.job(tmp_path))]
    done = subprocess.run(command, env=own_environment(RAY_ADDRESS="local"), capture_output=True, text=True, check=True)
    assert "ZeroDivisionError" in done.stdout
    assert 'File "' not in done.stdout + done.stderr
    assert 'File "' in (tmp_path / "out/logs/ray.log").read_text()


def test_an_object_store_gets_each_runs_log_while_it_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "BEAT_SECONDS", 0.05)
    with storage.moto() as bucket, bucket.in_environment(), bare_run(tmp_path) as run:
        run.output = output = Output(bucket.url)
        for text in (b"first", b"second"):
            with ray_log(output) as log, journal.Journal(run, "run", log).kept():
                log.path.write_bytes(text)
                until(lambda text=text: output.read("logs/ray.log") == text, 20)
        runs = [name.removesuffix(".json") for name in output.children("runs")]
        assert [output.read(f"logs/{name}.log") for name in runs] == [b"first", b"second"]
