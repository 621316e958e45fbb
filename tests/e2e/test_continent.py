"""Three monthly runs over much land, with generated searches and no pixel work: see `tests/support/continent.py`.

By default it is a part of Africa. With PRESTOMAP_CONTINENT=1 it is all, which takes over an hour on two cores, and
about 30 GB of disk.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import shapely

from tests.support import continent
from tests.support.commands import own_environment

pytestmark = pytest.mark.slow

IS_WHOLE = bool(os.environ.get("PRESTOMAP_CONTINENT"))
REGION = continent.AFRICA if IS_WHOLE else shapely.box(15, 3, 20, 7)


def command(name, job):
    figures = job.with_name("figures.json")
    arguments = [sys.executable, "-m", "tests.support.continent", figures, name, job, "--json"]
    environment = own_environment(PYTHONPATH=str(Path(__file__).parents[2]))
    began = time.monotonic()
    printed = subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, check=True).stdout
    seconds = round(time.monotonic() - began)
    print(name, seconds, "s", figures.read_text(), flush=True)
    return SimpleNamespace(**json.loads(printed), **json.loads(figures.read_text()))


def test_the_driver_keeps_up_and_each_month_reads_one_month(tmp_path):
    job = continent.write_job(tmp_path, REGION, "2023-01")
    first = command("run", job)
    tiles = first.stages["plan"]["tiles"]
    assert tiles > (1_000_000 if IS_WHOLE else 9000)
    assert (first.stages["cube"]["made"], first.stages["map"]["made"]) == ((12 + 12 + 1) * tiles, tiles)

    again = command("run", job)
    assert (again.stages["cube"]["made"], again.stages["map"]["made"], again.stages["map"]["kept"]) == (0, 0, tiles)
    assert command("status", job).complete

    later = command("run", continent.write_job(tmp_path, REGION, "2023-02"))
    assert (later.stages["cube"]["made"], later.stages["map"]["made"]) == (2 * tiles, tiles)
    assert later.stages["cube"]["deleted_months"] == ["2023-01"]
    assert max(first.megabytes, again.megabytes, later.megabytes) < 2048
