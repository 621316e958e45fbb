"""The manifests against their schemas and Ray's autoscaler. KubeRay's is not packaged, so its keys are listed."""

from importlib import metadata

import pytest
import yaml
from kubernetes_validate import utils

from tests.deploy.files import DEPLOY


def validate(resource):
    utils.validate(resource, utils.major_minor(utils.latest_version()), strict=True)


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
        validate({"apiVersion": "v1", "kind": "Pod", **group["template"]})
        assert group["template"]["spec"]["securityContext"]["runAsNonRoot"]


def pods():
    cluster = yaml.safe_load((DEPLOY / "kubernetes/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    return [group["template"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def test_rays_autoscaler_finds_a_head_without_cores_and_workers_that_start_at_once():
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    cluster = yaml.safe_load((DEPLOY / "kubernetes/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    config = _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "a", "namespace": "b"}, "spec": cluster})
    resources = [kind["resources"] for kind in config["available_node_types"].values()]
    assert [(node["CPU"], node.get("GPU", 0)) for node in resources] == [(0, 0), (15, 0), (7, 1)]
    assert config["upscaling_speed"] >= config["max_workers"] == 108


@pytest.mark.parametrize(
    "label",
    [
        ("kubernetes.azure.com/scalesetpriority", "spot"),
        ("cloud.google.com/gke-spot", "true"),
        ("karpenter.sh/capacity-type", "spot"),
        ("eks.amazonaws.com/capacityType", "SPOT"),
    ],
)
def test_the_head_is_kept_off_each_clouds_spot_nodes(label):
    affinity = pods()[0]["spec"]["affinity"]["nodeAffinity"]
    [term] = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert {"key": label[0], "operator": "NotIn", "values": [label[1]]} in term["matchExpressions"]


def test_only_gpu_workers_go_to_gpu_nodes_and_each_has_disk_for_its_cores():
    _, cpu, gpu = (pod["spec"] for pod in pods())
    assert ["nvidia.com/gpu" in [taint["key"] for taint in pod["tolerations"]] for pod in (cpu, gpu)] == [False, True]
    for pod in (cpu, gpu):
        resources = pod["containers"][0]["resources"]
        assert int(resources["requests"]["ephemeral-storage"].removesuffix("Gi")) > 4 * int(resources["limits"]["cpu"])


def test_every_pod_can_log_in_to_azure_by_its_account(tmp_path, monkeypatch):
    from azure.identity.aio import DefaultAzureCredential, WorkloadIdentityCredential

    accounts = list(yaml.safe_load_all((DEPLOY / "kubernetes/accounts.yaml").read_text()))
    for account in accounts:
        validate(account)
    # What Azure's webhook adds to a pod that has the label.
    (tmp_path / "token").write_text("test")
    added = {"CLIENT_ID": "a", "TENANT_ID": "b", "FEDERATED_TOKEN_FILE": str(tmp_path / "token")}
    for name, value in (added | {"AUTHORITY_HOST": "https://127.0.0.1"}).items():
        monkeypatch.setenv(f"AZURE_{name}", value)
    for pod in pods():
        assert pod["metadata"]["labels"]["azure.workload.identity/use"] == "true"
        assert pod["spec"]["serviceAccountName"] in [account["metadata"]["name"] for account in accounts]
        for variable in pod["spec"]["containers"][0]["env"]:
            monkeypatch.setenv(variable["name"], variable["value"])
        assert WorkloadIdentityCredential in map(type, DefaultAzureCredential().credentials)
