"""A head and two workers that share only an S3 server and the rehearsal provider. The scenes are synthetic."""

import io
import json
import tempfile
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray as xr

from prestomap import pipeline
from prestomap.models.presto.weights import Weights
from prestomap.pipeline.storage.output import Output
from tests.e2e.test_training import TINY
from tests.support import storage
from tests.support.commands import kill_family, until
from tests.support.jobs import write_job
from tests.support.machines import DASHBOARD, can_make_namespaces, machines
from tests.support.provider import provider

pytestmark = pytest.mark.slow


def job_of(farm, folder, network, output, workers=1):
    job = {
        "region": {"file": str(farm.folder / "region.geojson")},
        "period": {"start": "2023-05", "months": 3},
        "model": {"weights": str(farm.folder / "untrained.safetensors")},
        "maps": {"cover": farm.map(smooth=10)},
        "samples": {"pixels": 25, "landcover": None},
        "pretrain": TINY | {"workers": workers},
        "grid": {"tile": 16},
    }
    return write_job(folder, job | {"network": network, "output": output})


class Site:
    """The cluster, with its provider and bucket."""

    def __init__(self, farm, folder, fake, bucket, nodes):
        self.fake = fake
        self.nodes = nodes
        self.log = folder / "log"
        self.network = fake.network | {"mirrors": {"https://": nodes.relayed(fake.network["mirrors"]["https://"])}}
        self.keys = bucket.variables | {"AWS_ENDPOINT_URL": nodes.relayed(bucket.variables["AWS_ENDPOINT_URL"])}
        self.job = job_of(farm, folder, self.network, "s3://maps/out", workers=2)
        self.output = Output("s3://maps/out")

    def submit(self, command, *options, job=None):
        passed_on = [f"--env={name}" for name in self.keys]
        words = ["submit", job or self.job, "--address", DASHBOARD, "--follow", *passed_on, "--command", command]
        return self.nodes.beside_the_head(*words, "--", *options, log=self.log, **self.keys)

    def finish(self, client):
        assert client.wait(400) == 0, self.log.read_text()


@pytest.fixture(scope="module")
def site(farm, tmp_path_factory):
    if not can_make_namespaces():
        pytest.skip("needs the right to make network namespaces")
    folder = tmp_path_factory.mktemp("site")
    with (
        tempfile.TemporaryDirectory(prefix="ray") as home,
        provider(farm, folder) as fake,
        storage.moto() as bucket,
        bucket.in_environment(),
        machines(Path(home), hidden=tmp_path_factory.getbasetemp()) as nodes,
    ):
        nodes.add_head()
        nodes.add_worker()
        nodes.add_worker()
        yield Site(farm, folder, fake, bucket, nodes)


def build_the_cube_while_a_node_is_lost_and_another_joins(site):
    is_reading = threading.Event()
    has_changed = threading.Event()

    def hold(request):
        if "/B04" in request.path and request.method == "GET":
            is_reading.set()
            has_changed.wait(15)

    site.fake.before = hold
    client = site.submit("cube")
    assert is_reading.wait(120), site.log.read_text()
    kill_family(site.nodes.nodes[1])
    has_changed.set()
    site.nodes.add_worker()
    site.finish(client)


def map_until_the_driver_is_killed(site):
    client = site.submit("map")
    until(lambda: any(file.startswith("maps-") and "/utm31n/0/" in file for file in site.output.files("records")))
    family = site.nodes.nodes[0].children(recursive=True)
    for driver in [process for process in family if process.cmdline()[-2:] == ["map", "job.yaml"]]:
        driver.kill()
    assert client.wait(60) == 1, site.log.read_text()


def pixels_of(folder):
    found = {}
    for name in (file for file in folder.files("") if file.endswith(".tif")):
        with rasterio.MemoryFile(folder.read(name)) as file, file.open() as raster:
            found[name] = raster.read().tolist()
    return found


def test_every_command_gives_the_stores_of_one_machine(farm, site, ray_cluster, tmp_path):
    alone = job_of(farm, tmp_path, site.fake.network, "out")
    for command in (pipeline.run, pipeline.export, pipeline.pretrain):
        command(alone)
    sample = pipeline.assess(alone, size=40)["sample"]
    local = Output(str(tmp_path / "out"))

    build_the_cube_while_a_node_is_lost_and_another_joins(site)
    site.finish(site.submit("fit"))
    map_until_the_driver_is_killed(site)
    for command in ("map", "report", "export", "samples", "pretrain"):
        site.finish(site.submit(command))
    site.finish(site.submit("assess", "--size", "40"))

    output = site.output
    for open_store in (pipeline.open_cube, pipeline.open_maps):
        xr.testing.assert_equal(open_store(site.job), open_store(alone))
    assert output.size("report.html") > 10_000
    exported = pixels_of(local.below("export"))
    assert exported
    assert pixels_of(output.below("export")) == exported
    [drawn] = [file for file in output.files("assessments/submitted") if file.endswith(".csv")]
    table = pd.read_csv(io.BytesIO(output.read(f"assessments/submitted/{drawn}")))
    pd.testing.assert_frame_equal(table, pd.read_csv(sample))
    assert output.read_json("samples/manifest.json")["sites"] == local.read_json("samples/manifest.json")["sites"]
    ours, theirs = (Weights.from_bytes(at.read("pretrain/encoder.safetensors"), "").arrays for at in (output, local))
    for name in (name for name in theirs if not name.endswith("qkv.bias")):
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-5, rtol=0, err_msg=name)
    states = [json.loads(output.read(f"runs/{name}"))["state"] for name in output.children("runs")]
    assert states.count("running") == 1, "The driver was to die once"


def test_an_output_that_workers_cannot_see_is_refused(farm, site, tmp_path):
    client = site.submit("cube", job=job_of(farm, tmp_path, site.network, "out"))
    assert client.wait(200) == 1
    assert "is not on a disk that every node has" in site.log.read_text()
