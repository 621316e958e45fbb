import ipaddress
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


@pytest.mark.slow
def test_the_demo_runs_from_a_git_url_in_another_folder_and_stays_on_loopback(tmp_path):
    repository = Path(__file__).parents[2]
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site"]
    subprocess.run([*install, f"git+{repository.as_uri()}"], check=True)
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "PRESTOMAP_"))}
    # The demo is small enough to do without Ray, whose sockets are the ones to watch.
    environment |= {"PYTHONPATH": str(tmp_path / "site"), "RAY_ADDRESS": "local"}
    options = {"cwd": tmp_path, "env": environment, "text": True}
    origin = subprocess.check_output([sys.executable, "-c", "import prestomap.stac as s; print(s.__file__)"], **options)
    assert origin.startswith(str(tmp_path))

    addresses = set()
    with psutil.Popen([tmp_path / "site/bin/prestomap", "demo", "--json"], stdout=subprocess.PIPE, **options) as demo:
        while demo.poll() is None:
            with suppress(psutil.Error):
                for process in (demo, *demo.children(recursive=True)):
                    addresses |= {
                        end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end
                    }
            time.sleep(0.5)
        report = json.loads(demo.stdout.read())
    assert addresses
    assert [ip for ip in addresses if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback] == []
    assert report["cover_accuracy"] > 0.9
    assert report["biomass_r2"] > 0.75
    assert (tmp_path / "prestomap-demo/demo.png").stat().st_size > 100_000
