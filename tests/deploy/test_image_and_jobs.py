import re
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from prestomap import pipeline
from tests.deploy.files import DEPLOY, ROOT


@pytest.mark.parametrize("path", sorted(DEPLOY.glob("jobs/*.yaml")), ids=lambda path: path.stem)
def test_an_example_job_reads_its_imagery_in_the_cloud_of_its_output(path):
    job = pipeline.load_job(path)
    assert job.maps or job.samples.sites
    providers = {source.provider for source in job.sources.active().values() if source.sensor.is_imagery}
    assert providers == {"earth-search" if job.output.startswith("s3://") else None}, "The default is on Azure"


def test_the_image_copies_files_that_exist_and_does_not_run_as_root():
    text = (DEPLOY / "Dockerfile").read_text()
    copied = [name for line in re.findall(r"^COPY (?!--)(.*) \S+$", text, re.MULTILINE) for name in line.split()]
    assert [name for name in copied if not (ROOT / name).exists()] == []
    assert {"models", "pipeline", "stac", "pyproject.toml"} <= set(copied)
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["1000"]


def test_the_images_cloud_clients_are_pinned_with_all_that_they_need():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    waiting = [Requirement(text) for text in (*extras["s3"], *extras["gs"], *extras["az"], "boto3")]
    needed = set()
    while waiting:
        requirement = waiting.pop()
        needed.add(canonicalize_name(requirement.name))
        for other in map(Requirement, metadata.requires(requirement.name) or ()):
            applies = not other.marker or any(other.marker.evaluate({"extra": e}) for e in ("", *requirement.extras))
            if applies and (other.extras or canonicalize_name(other.name) not in needed):
                waiting.append(other)
    pinned = {canonicalize_name(line.partition("==")[0]) for line in (ROOT / "constraints.txt").read_text().split()}
    assert len(needed) > 20
    assert needed - pinned <= {"setuptools"}
