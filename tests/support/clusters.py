"""A Ray cluster of separate nodes on loopback."""

import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.commands import kill_family, own_environment, until
from tests.support.servers import closed_port

# `ray start` adds a node only where Ray listens on every interface, so this does what Ray's own test clusters do.
_WORKER = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, object_store_memory=2e8, **ports))
print("Ray runtime started")
signal.pause()
"""


class Nodes:
    def __init__(self, home, variables):
        self.home, self.address, self.dashboard = home, f"127.0.0.1:{closed_port()}", closed_port()
        self.variables = variables | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self.processes = []
        # Without this, the head would ask metadata addresses which cloud it is on.
        (home / "ray_bootstrap_config.yaml").write_text("{}")

    def start(self, *command):
        log, tools = self.home / f"node{len(self.processes)}.log", Path(sys.executable).parent
        environment = own_environment(**self.variables, HOME=str(self.home), PYTHONUNBUFFERED="1")
        environment |= {"PATH": f"{tools}:{environment['PATH']}", "RAY_health_check_period_ms": "1000"}
        with log.open("w") as file:
            self.processes.append(
                process := psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
            )
        until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def add_worker(self):
        return self.start(sys.executable, "-c", _WORKER, self.address)


@contextmanager
def cluster(**variables):
    """A head that does no work, and two workers."""
    nodes = Nodes(Path(tempfile.mkdtemp(prefix="ray")), variables)
    try:
        port = nodes.address.partition(":")[2]
        nodes.start(
            "ray",
            "start",
            "--head",
            "--block",
            "--node-ip-address=127.0.0.1",
            "--object-store-memory=200000000",
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={closed_port()}",
            f"--port={port}",
            "--num-cpus=0",
            "--dashboard-host=127.0.0.1",
            f"--dashboard-port={nodes.dashboard}",
            f"--temp-dir={nodes.home}",
            f"--ray-client-server-port={closed_port()}",
        )
        nodes.workers = [nodes.add_worker(), nodes.add_worker()]
        yield nodes
    finally:
        for process in nodes.processes[::-1]:
            with suppress(psutil.Error):
                kill_family(process)
        shutil.rmtree(nodes.home, ignore_errors=True)
