"""A Ray that counts a GPU on a machine that has none: as on a Mac, or with a build of torch that has no CUDA."""

import os
import time
from dataclasses import dataclass

import pytest
import ray
import torch
import xarray as xr

from prestomap import pipeline
from prestomap.pipeline.runtime import actors, devices
from prestomap.pipeline.runtime.devices import Gpu
from prestomap.pipeline.runtime.run_tasks import Step, gpu_for_fitting, run_tasks
from prestomap.pipeline.runtime.task import ModelTask
from tests.support.inline import without_ray
from tests.support.jobs import bare_run, read

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU"),
    pytest.mark.usefixtures("logical_gpu"),
]


def task_type():
    """Made here, so that it is sent to workers whole."""

    @dataclass(frozen=True)
    class Witness(ModelTask):
        """Notes who has it, and waits until so many processes have had one."""

        number: int
        processes: int

        def describe(self, result):
            return f"tile {self.number}"

        def read(self, folder, supplied):
            return folder

        def compute(self, hardware, folder):
            (folder / f"{'gpu' if hardware.gpu else 'cpu'}-{os.getpid()}").touch()
            deadline = time.monotonic() + 60
            while len(list(folder.iterdir())) < self.processes and time.monotonic() < deadline:
                time.sleep(0.05)

        def write(self, folder, outputs):
            pass

    return Witness


Witness = task_type()


def workers_used(folder, processes, **compute):
    with bare_run(folder, compute=compute) as run:
        tasks = [Witness(number, processes) for number in range(12)]
        run_tasks(run, Step("map", 12, "tiles"), tasks, folder, load=lambda _, hardware: hardware)
    return sorted(path.name.partition("-")[0] for path in folder.iterdir())


def pretend(monkeypatch, pixels_per_second=20_000, device="cpu"):
    """That the probe passes."""
    monkeypatch.setattr(devices, "probe", lambda: Gpu("logical", 2**40, pixels_per_second, device))


def test_a_gpu_that_torch_cannot_use_leaves_every_core_at_work_and_the_run_says_so(tmp_path, caplog):
    assert workers_used(tmp_path, 2) == ["cpu", "cpu"]
    assert "finds no CUDA device), so CPUs do its work" in caplog.text


@pytest.mark.slow
def test_it_is_an_error_if_the_job_asks_for_a_gpu(tmp_path):
    with pytest.raises(pipeline.JobError, match=r"`compute.gpu` is true, and the GPU cannot be used .*no CUDA device"):
        workers_used(tmp_path, 1, gpu=True)


def test_a_job_that_wants_no_gpu_gets_none_for_fitting_either(tmp_path, monkeypatch):
    pretend(monkeypatch)
    with bare_run(tmp_path) as run:
        assert gpu_for_fitting(run)
    with bare_run(tmp_path, compute={"gpu": False}) as run:
        assert gpu_for_fitting(run) is None
        assert run.cluster.gpu is None


@pytest.mark.parametrize(
    ("rate", "expected"), [(20_000, ["cpu", "gpu"]), pytest.param(400_000, ["gpu", "gpu"], marks=pytest.mark.slow)]
)
def test_a_gpu_is_fed_by_as_many_cores_as_keep_it_busy_and_the_others_map(tmp_path, monkeypatch, rate, expected):
    pretend(monkeypatch, rate)
    assert workers_used(tmp_path, 2) == expected


@pytest.mark.slow
def test_cpus_take_over_if_a_gpu_passes_the_probe_and_then_fails(tmp_path, monkeypatch, caplog):
    pretend(monkeypatch, 400_000, device="cuda")
    assert workers_used(tmp_path, 2) == ["cpu", "cpu"]
    assert "so CPUs do its work" in caplog.text


@pytest.mark.slow
def test_cpus_take_over_if_another_job_takes_the_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(actors, "_FEEDER_START_SECONDS", 1)
    monkeypatch.setattr("prestomap.pipeline.runtime.cluster.Cluster.gpu", Gpu("logical", 2**40, 400_000, "cpu"))
    holder = ray.remote(num_cpus=0, num_gpus=1)(type("Holder", (), {"ready": lambda self: None})).remote()
    ray.get(holder.ready.remote())
    assert workers_used(tmp_path, 2) == ["cpu", "cpu"]
    ray.kill(holder)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [True, False])
def test_feeders_and_cpus_together_make_the_maps_of_cpus_alone(farm, tmp_path, monkeypatch, keep):
    settings = {"grid": {"tile": 16}, "maps": {"cover": farm.map()}, "cube": {"keep": keep}}
    with without_ray():
        pipeline.map(farm.job(tmp_path / "alone", **settings))
    pretend(monkeypatch)
    pipeline.map(farm.job(tmp_path, **settings, compute={"gpu": True}))
    xr.testing.assert_allclose(read(tmp_path / "out/maps.zarr"), read(tmp_path / "alone/out/maps.zarr"), atol=0.005)


@pytest.mark.slow
def test_doctor_says_whether_the_gpu_works(farm, tmp_path, monkeypatch):
    def finding(**compute):
        check = pipeline.doctor(farm.job(tmp_path, compute=compute))[-1]
        return check.name, check.ok, check.finding

    assert finding() == ("gpu", True, "it cannot be used, so CPUs do its work")
    assert finding(gpu=True)[:2] == ("gpu", False)
    assert finding(gpu=False)[0] == "ray"
    pretend(monkeypatch)
    assert finding()[2] == "logical ran the encoder at 20,000 pixels a second, and will be fed by 1 core"
