"""Each file of deploy/ against its schema. KubeRay's own is not packaged, so its keys are listed here."""

import json
import re
from importlib import metadata, resources
from pathlib import Path

import jsonschema
import pytest
import yaml
from kubernetes_validate import utils

from prestomap import pipeline

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def validate(resource):
    utils.validate(resource, utils.major_minor(utils.latest_version()), strict=True)


@pytest.mark.parametrize("path", sorted(DEPLOY.glob("jobs/*.yaml")), ids=lambda path: path.stem)
def test_example_jobs_load(path):
    job = pipeline.load_job(path)
    assert job.maps or job.samples.sites


def test_the_schedule_is_valid_and_forbids_overlap():
    schedule, *others = yaml.safe_load_all((DEPLOY / "kubernetes/cronjob.yaml").read_text())
    for resource in (schedule, *others):
        validate(resource)
    assert schedule["spec"]["concurrencyPolicy"] == "Forbid"
    with pytest.raises(utils.ValidationError):
        validate(schedule | {"spec": schedule["spec"] | {"concurrency": "Forbid"}})


def test_the_ray_job_has_valid_unprivileged_pods_behind_a_token():
    spec = yaml.safe_load((DEPLOY / "kubernetes/rayjob.yaml").read_text())["spec"]
    cluster = spec["rayClusterSpec"]
    assert spec.keys() <= {
        "entrypoint",
        "backoffLimit",
        "shutdownAfterJobFinishes",
        "ttlSecondsAfterFinished",
        "rayClusterSpec",
    }
    assert cluster.keys() <= {
        "rayVersion",
        "authOptions",
        "enableInTreeAutoscaling",
        "autoscalerOptions",
        "headGroupSpec",
        "workerGroupSpecs",
    }
    assert cluster["rayVersion"] == metadata.version("ray")
    assert (cluster["authOptions"], cluster["headGroupSpec"]["serviceType"]) == ({"mode": "token"}, "ClusterIP")
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group.keys() <= {
            "groupName",
            "replicas",
            "minReplicas",
            "maxReplicas",
            "rayStartParams",
            "template",
            "serviceType",
        }
        validate({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]})
        assert group["template"]["spec"]["securityContext"]["runAsNonRoot"]


def test_the_launchers_file_is_valid_and_leaves_ray_no_port_to_open(monkeypatch):
    """Any security group that Ray makes lets the whole world reach SSH."""
    from ray.autoscaler._private.aws import config as aws

    config = yaml.safe_load((DEPLOY / "cluster.yaml").read_text())
    jsonschema.validate(config, json.loads((resources.files("ray") / "autoscaler/ray-schema.json").read_text()))
    monkeypatch.setattr(aws, "_upsert_security_groups", lambda _, types: pytest.fail(f"Ray makes a group for {types}"))
    aws._configure_security_group(config)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


def test_the_image_copies_files_that_exist_and_does_not_run_as_root():
    text = (DEPLOY / "Dockerfile").read_text()
    copied = [name for line in re.findall(r"^COPY (?!--)(.*) \S+$", text, re.MULTILINE) for name in line.split()]
    assert [name for name in copied if not (ROOT / name).exists()] == []
    assert {"models", "pipeline", "stac", "pyproject.toml"} <= set(copied)
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["1000"]
