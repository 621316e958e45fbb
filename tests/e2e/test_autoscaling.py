"""What a cluster's autoscaler is told by a job that has far more work than the cluster has cores."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.clusters import cluster
from tests.support.commands import kill_family, own_environment, until

pytestmark = pytest.mark.slow

_DRIVER = """
import sys, time
from pathlib import Path
from prestomap.pipeline.runtime.run_tasks import Step, run_tasks
from prestomap.pipeline.runtime.task import ModelTask
from tests.support.jobs import bare_run

class Endless(ModelTask):
    run = read = compute = write = describe = lambda *_: time.sleep(600)

address, folder, kind = sys.argv[1:]
with bare_run(Path(folder), compute={"address": address}) as run:
    load = (lambda *_: None) if kind == "actors" else None
    run_tasks(run, Step("work", 8000, "tiles"), (Endless() for _ in range(8000)), load=load)
"""
_DEMAND = """
import sys, ray
from ray.autoscaler.v2.sdk import get_cluster_status
ray.init(sys.argv[1], logging_level="error")
demands = get_cluster_status(sys.argv[1]).resource_demands.ray_task_actor_demand
print(sum(shape.bundle.get("CPU", 0) * shape.count for demand in demands for shape in demand.bundles_by_count))
"""


@pytest.mark.parametrize("kind", ["tasks", "actors"])
def test_it_asks_for_its_full_size_at_once_and_for_nothing_once_it_is_killed(tmp_path, kind):
    with cluster() as nodes:
        environment = own_environment(**nodes.variables, PYTHONPATH=str(Path(__file__).parents[2]))

        def cores_asked_for():
            printed = subprocess.check_output([sys.executable, "-c", _DEMAND, nodes.address], env=environment)
            return json.loads(printed.splitlines()[-1])

        driver = psutil.Popen([sys.executable, "-c", _DRIVER, nodes.address, tmp_path, kind], env=environment)
        try:
            # A worker for every 16 tiles, of which the cluster has two.
            until(lambda: 490 <= cores_asked_for() <= 500)
        finally:
            kill_family(driver)
        until(lambda: cores_asked_for() == 0)
