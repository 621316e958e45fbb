"""Several machines on this one: network namespaces on a bridge, each with temporary folders that no other sees.

They have no route but to the bridge, where a relay passes connections on to the test's servers on loopback.
"""

import secrets
import shlex
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.support.commands import kill_family, own_environment, until

# Set aside for benchmarks, so no real network has it.
_NETWORK = "198.18.77"
_BRIDGE = f"{_NETWORK}.1"
_HEAD = f"{_NETWORK}.2"
DASHBOARD = "http://127.0.0.1:8265"


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def can_make_namespaces():
    name = f"pm{secrets.token_hex(3)}"
    try:
        _ip("netns", "add", name)
    except (OSError, subprocess.CalledProcessError):
        return False
    _ip("netns", "delete", name)
    return True


def _pass_on(source, target):
    with suppress(OSError):
        while piece := source.recv(65536):
            target.sendall(piece)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            threading.Thread(target=_pass_on, args=[self.request, target], daemon=True).start()
            _pass_on(target, self.request)


class _RelayServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False
    request_queue_size = 128


class Machines:
    """`hidden` is a folder that nodes are not to see. `home` is an empty one, of which each has its own."""

    def __init__(self, stack, home, hidden):
        self.name = f"pm{secrets.token_hex(3)}"
        self.token = secrets.token_hex(32)
        self.nodes = []
        self._stack = stack
        self._home = home
        self._hidden = hidden
        _ip("link", "add", self.name, "type", "bridge")
        stack.callback(_ip, "link", "delete", self.name)
        _ip("address", "add", f"{_BRIDGE}/24", "dev", self.name)
        _ip("link", "set", self.name, "up")

    def relayed(self, url):
        """By which the nodes reach a server on loopback."""
        relay = self._stack.enter_context(_RelayServer((_BRIDGE, 0), _Relay))
        relay.target_port = urlsplit(url).port
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        self._stack.callback(relay.shutdown)
        return f"http://{_BRIDGE}:{relay.server_address[1]}/"

    def add_head(self):
        options = ["--port=6379", "--num-cpus=0", "--dashboard-host=127.0.0.1", f"--temp-dir={self._home}/ray"]
        return self._add_node("--head", *options)

    def add_worker(self):
        return self._add_node(f"--address={_HEAD}:6379", "--num-cpus=1")

    def beside_the_head(self, *arguments, log, **variables):
        """The command line, as through a tunnel to the head's dashboard. It sees the test's files."""
        command = [sys.executable, "-m", "prestomap.pipeline", *map(str, arguments)]
        return self._start(f"{self.name}-0", command, log, RAY_AUTH_TOKEN=self.token, **variables)

    def _add_node(self, *options):
        namespace = f"{self.name}-{len(self.nodes)}"
        address = f"{_NETWORK}.{len(self.nodes) + 2}"
        _ip("netns", "add", namespace)
        self._stack.callback(_ip, "netns", "delete", namespace)
        _ip("link", "add", namespace, "master", self.name, "up", "type", "veth", "peer", "eth0", "netns", namespace)
        _ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            _ip("-n", namespace, "link", "set", device, "up")

        ray = [Path(sys.executable).with_name("ray"), "start", "--block", "--object-store-memory=200000000", *options]
        steps = [
            *(shlex.join(["mount", "-t", "tmpfs", "tmpfs", str(folder)]) for folder in (self._home, self._hidden)),
            # Without this, the head would ask metadata addresses which cloud it is on.
            'echo {} > "$HOME/ray_bootstrap_config.yaml"',
            f"exec {shlex.join(map(str, ray))} --node-ip-address={address}",
        ]
        log = self._hidden / f"{namespace}.log"
        variables = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(self._home)) | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.token,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_health_check_period_ms": "1000",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GLOO_SOCKET_IFNAME": "eth0",
        }
        self.nodes.append(node := self._start(namespace, ["sh", "-c", " && ".join(steps)], log, **variables))
        until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    def _start(self, namespace, command, log, **variables):
        environment = own_environment(**variables, PYTHONUNBUFFERED="1")
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        with log.open("a") as file:
            command = ["ip", "netns", "exec", namespace, *command]
            process = psutil.Popen(command, env=environment, cwd="/", stdout=file, stderr=subprocess.STDOUT)
        self._stack.callback(kill_family, process)
        return process


@contextmanager
def machines(home, hidden):
    with ExitStack() as stack:
        yield Machines(stack, home, hidden)
