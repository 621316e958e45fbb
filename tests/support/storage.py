"""S3-compatible servers on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager

import boto3
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.commands import kill_family, until
from tests.support.servers import closed_port

KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}


@contextmanager
def _serving(command, port):
    """The variables with which a client finds the server, once that has a bucket `maps`."""

    def bucket_made():
        try:
            return client.create_bucket(Bucket="maps")
        except (BotoCoreError, ClientError):
            return None

    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id="test",
        aws_secret_access_key="test",
        config=Config(retries={"max_attempts": 0}),
    )
    environment = {"PATH": os.environ["PATH"]} | KEYS
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        until(bucket_made, 60)
        yield KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_EC2_METADATA_DISABLED": "true"}
    finally:
        kill_family(process)


def moto():
    port = closed_port()
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port)


def seaweed(folder):
    port = closed_port()
    ports = [f"-{name}.port{kind}={closed_port()}" for name in ("master", "volume", "filer") for kind in ("", ".grpc")]
    ports += [f"-s3.port={port}", f"-s3.port.grpc={closed_port()}"]
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=200",
        "-master.telemetry=false",
        "-s3",
        "-s3.port.iceberg=0",
    ]
    return _serving(["weed", "server", f"-dir={folder}", *options, *ports], port)
