import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def image_variables():
    """As the Dockerfile's last stage sets them."""
    last_stage = (DEPLOY / "Dockerfile").read_text().rpartition("\nFROM ")[2].replace("\\\n", " ")
    return [word for line in re.findall(r"^ENV (.*)", last_stage, re.MULTILINE) for word in shlex.split(line)]
