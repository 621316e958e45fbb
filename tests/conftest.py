import ipaddress
import os
import sys
from contextlib import ExitStack
from pathlib import Path

# Read when Ray is imported. A Ray that starts by itself has the defaults, and so asks metadata addresses.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

import pytest
from hypothesis import HealthCheck, settings

from prestomap import pipeline
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from tests.support.inline import without_ray
from tests.support.jobs import Farm

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# No result is to depend on the CPU. Set it to bfloat16 or auto to run the same tests in that precision.
os.environ.setdefault("PRESTOMAP_PRECISION", "float32")

_offline = True


def _refuse_other_hosts(event, arguments):
    if not _offline or event not in ("socket.connect", "socket.getaddrinfo"):
        return
    address = arguments[1] if event == "socket.connect" else arguments
    if not isinstance(address, tuple) or address[0] in (None, "", "localhost", os.uname().nodename):
        return
    try:
        local = ipaddress.ip_address(address[0]).is_loopback
    except ValueError:
        local = False
    if not local:
        pytest.fail(f"A test tried to reach {address[0]}")


sys.addaudithook(_refuse_other_hosts)


@pytest.fixture(autouse=True)
def _network(request):
    global _offline
    _offline = request.node.get_closest_marker("online") is None


@pytest.fixture(scope="session")
def data():
    folder = os.environ.get("PRESTOMAP_DATA")
    if not folder or not Path(folder, "presto/default_model.pt").is_file():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PRESTOMAP_DATA does not name the folder of real data")
    return Path(folder).resolve()


class _OneRay(ExitStack):
    """A process can have only one at a time. It is kept until a test needs another kind."""

    settings = None

    def start(self, **settings):
        if settings != self.settings:
            self.close()
            self.enter_context(pipeline.embedded_ray(cpus=2, **settings))
            self.settings = settings


@pytest.fixture(scope="session")
def _one_ray():
    with _OneRay() as ray:
        yield ray


@pytest.fixture(scope="module")
def ray_cluster(_one_ray):
    _one_ray.start()


@pytest.fixture(scope="module")
def logical_gpu(_one_ray):
    _one_ray.start(gpus=1)


@pytest.fixture(scope="module")
def no_ray():
    """For tests of what a run makes, and not of how its work is shared out. It spares them the start of each actor."""
    with without_ray():
        yield


@pytest.fixture(scope="module", params=["no_ray", pytest.param("ray_cluster", marks=pytest.mark.slow)])
def ray_when_slow(request):
    """The quick tests do without Ray, and the slow ones run the same on it."""
    request.getfixturevalue(request.param)


def pytest_collection_modifyitems(items):
    """A test that is slow anyway runs only on Ray."""
    items[:] = [item for item in items if not (item.get_closest_marker("slow") and "[no_ray" in item.name)]


@pytest.fixture(scope="session")
def farm(tmp_path_factory):
    """45 x 70 synthetic pixels that lie askew to every tile size in use, with five months of scenes."""
    return Farm.write(tmp_path_factory.mktemp("farm"), Landscape((45, 70), left=499_910, top=5_404_130))
