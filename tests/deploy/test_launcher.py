"""What Ray's launcher makes of cluster.yaml, against a mock of AWS and with its commands to the nodes recorded."""

import json
import shlex
from fnmatch import fnmatch

import boto3
import botocore.client
import moto
import pytest
import yaml
from ray.autoscaler._private import command_runner, commands, util
from ray.autoscaler._private.aws import config as aws
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

from prestomap.pipeline.runtime.variables import variables
from tests.deploy.files import DEPLOY, image_variables
from tests.support.storage import KEYS

REGION = "us-west-2"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """As `ray up` completes it, once its user has made what the file's first lines say."""
    home = tmp_path_factory.mktemp("home")
    with variables(KEYS | {"HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"}), moto.mock_aws():
        ec2 = boto3.client("ec2", REGION)
        group = ec2.create_security_group(GroupName="prestomap", Description="prestomap")["GroupId"]
        image = ec2.describe_images()["Images"][0]["ImageId"]
        for name in ("prestomap-head", "prestomap-worker"):
            boto3.client("iam", REGION).create_instance_profile(InstanceProfileName=name)
        text = (DEPLOY / "cluster.yaml").read_text().replace(f"sg-{'0' * 17}", group).replace(f"ami-{'0' * 17}", image)
        prepared = AWSNodeProvider.fillout_available_node_types_resources(util.prepare_config(yaml.safe_load(text)))
        util.validate_config(prepared)
        yield aws.bootstrap_aws(prepared)


def test_ray_opens_no_port_and_takes_none_of_its_own_images(config):
    groups = boto3.client("ec2", REGION).describe_security_groups()["SecurityGroups"]
    assert {group["GroupName"] for group in groups} == {"default", "prestomap"}
    assert not [rule for group in groups for rule in group["IpPermissions"] if rule["IpRanges"]]
    images = {kind["node_config"]["ImageId"] for kind in config["available_node_types"].values()}
    assert not images & set(aws.DEFAULT_AMI.values())
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]


def test_the_head_takes_no_work_and_is_not_spot(config):
    kinds = config["available_node_types"]
    assert {name: kind["resources"]["CPU"] for name, kind in kinds.items()} == {"head": 0, "cpu": 16, "gpu": 8}
    assert kinds["gpu"]["resources"]["GPU"] == 1
    assert [name for name, kind in kinds.items() if "InstanceMarketOptions" not in kind["node_config"]] == ["head"]


def test_the_heads_policy_allows_all_that_the_autoscaler_asks_of_aws(config, monkeypatch):
    asked = set()
    call = botocore.client.BaseClient._make_api_call

    def recorded(client, operation, arguments):
        asked.add(f"{client.meta.service_model.service_name}:{operation}")
        return call(client, operation, arguments)

    monkeypatch.setattr(botocore.client.BaseClient, "_make_api_call", recorded)
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    node_config = config["available_node_types"]["cpu"]["node_config"]
    [node] = provider.create_node(node_config, {"ray-node-type": "worker"}, 1)
    assert provider.non_terminated_nodes({}) == [node]
    provider.set_node_tags(node, {"ray-node-status": "up-to-date"})
    provider.terminate_nodes([node])

    statements = json.loads((DEPLOY / "aws/head.json").read_text())["Statement"]
    allowed = [action for statement in statements for action in statement["Action"]]
    assert {"ec2:RunInstances", "ec2:TerminateInstances"} <= asked
    assert [action for action in asked if not any(fnmatch(action, pattern) for pattern in allowed)] == []
    [passing] = [statement for statement in statements if "iam:PassRole" in statement["Action"]]
    assert passing["Resource"].endswith(f"role/{node_config['IamInstanceProfile']['Name']}")


def test_a_gpu_nodes_container_sees_its_gpu_and_finds_the_token_in_its_users_home(config, monkeypatch):
    answers = {
        "command -v docker": "/usr/bin/docker",
        ".State.Running": "false",
        ".Config.Env": json.dumps(image_variables()),
        ".Runtimes": "nvidia-container-runtime",
        "meminfo": "MemAvailable: 30000000 kB",
    }
    run = []

    def answer(_, command, **options):
        run.append(command)
        return next((text for key, text in answers.items() if key in command), "").encode()

    monkeypatch.setattr(command_runner.SSHCommandRunner, "run", answer)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "test")
    monkeypatch.setattr(commands, "load_or_create_cluster_token", lambda: "test")
    token_file, _ = commands._add_auth_token_file_mount(config, keep_cluster_auth_token=False)
    ssh = {"log_prefix": "", "node_id": "node", "provider": None, "process_runner": None, "use_internal_ip": True}
    runner = command_runner.DockerCommandRunner(
        config["docker"], auth_config=config["auth"], cluster_name=config["cluster_name"], **ssh
    )
    with token_file:
        runner.run_init(as_head=False, file_mounts=config["file_mounts"], sync_run_yet=True)

    [words] = [shlex.split(command) for command in run if command.startswith("docker run")]
    assert words[words.index("-v") + 1].endswith(":/home/prestomap/.ray/auth_token")
    assert {"--runtime=nvidia", "NVIDIA_VISIBLE_DEVICES=all", "nofile=65536:65536"} <= set(words)
    assert config["docker"]["image"].partition("/")[0] in config["initialization_commands"][0]
