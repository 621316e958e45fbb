import re
import subprocess
import sys

import pytest

from prestomap.pipeline import JobError, load_job
from prestomap.pipeline.operations.submit import package
from tests.support.jobs import cli

REGION, PERIOD = "region: {bbox: [4.0, 50.0, 4.1, 50.1]}\n", "period: {start: 2021-03}\n"
CLEAN = f"{REGION}{PERIOD}output: out\n"
WITH_MAP = CLEAN + "maps:\n  m:\n    task: classification\n    labels: a\n    "


def load(folder, content):
    (folder / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_job(folder / "job.yaml")


def test_three_keys_make_a_job_with_four_sources_and_twelve_months(tmp_path):
    job = load(tmp_path, CLEAN)
    assert list(job.sources.active()) == ["s2", "s1", "weather", "dem"]
    assert str(job.period) == "2021-03_2022-02"
    assert job.locate(job.output) == str(tmp_path / "out")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN + "maps:\nsources:\n",
        *(CLEAN.replace("2021-03", month) for month in ("2021-03-01", "2021/3", "03/2021", "March 2021")),
    ],
)
def test_a_file_as_people_type_it_is_the_same_job(tmp_path, content):
    assert load(tmp_path, content).model_dump() == load(tmp_path, CLEAN).model_dump()


def test_class_names_that_yaml_would_turn_into_booleans_stay_text(tmp_path):
    job = load(tmp_path, CLEAN + "maps: {m: {task: classification, labels: a, column: b, classes: {no: 010}}}")
    assert job.maps["m"].classes == {"no": "010"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("period", "peroid"), "unknown key `peroid`. Did you mean `period`?"),
        (CLEAN + "sources: {s2: {colection: x}}", "`sources.s2.colection`. Did you mean `collection`?"),
        (CLEAN.replace("2021-03", "2021-13"), "`period.start` is 2021-13: this is not a month"),
        (CLEAN.replace("2021-03", "2021-03-15"), "write 2021-03"),
        (CLEAN.replace("2021-03", "2921-03"), "no data for that month"),
        (CLEAN.replace("2021-03", "2021-03, months: 25"), "`period.months` is 25"),
        (CLEAN.replace("50.1", "49.1"), "south (50.0) must be less than north (49.1)"),
        (CLEAN.replace("4.1", "3.1"), "west (4.0) must be less than east (3.1)"),
        (CLEAN.replace("50.1", "5600000"), "latitudes at 90"),
        (REGION + PERIOD, "`output` is missing"),
        (CLEAN + PERIOD, "line 4: `period` is given twice"),
        (CLEAN + "grid:\n\ttile: 64", "indent with spaces"),
        (CLEAN.replace("region: ", "region:\u00a0"), "no-break spaces"),
        (CLEAN + "sources: {s1: earth-search}", "choose one of planetary-computer"),
        (CLEAN + "maps: {x: {task: regression, labels: a, column: b}}", "clashes with `x`"),
        (CLEAN + "maps: {../m: {task: regression, labels: a, column: b}}", "cannot name a map"),
        (WITH_MAP + "classes: {wheat, barley: cereal}", "line 8: `maps.m.classes.wheat` has no value"),
        (WITH_MAP + "classes: {[wheat, barley]: cereal}", "line 8: a key is in brackets"),
        (WITH_MAP + "classes: {unknown: None}", "is None. Write null to ignore those labels, or 'None' in quotes"),
        (WITH_MAP + "encoding: chinese-ish", "`maps.m.encoding` is chinese-ish: this is no known encoding"),
        (CLEAN + "cube: {keep: }", "line 4: `cube.keep` has no value"),
        (CLEAN + "sources:\n  s1:\n  # direction: ascending", "line 5: `sources.s1` has no value"),
        (CLEAN + "metatrain: {iterations: 99999999999}", "`metatrain.iterations` is 99999999999"),
        (CLEAN + 'title: "C:\\Users"', "put Windows paths in single quotes"),
        (CLEAN + "title: a\x1b", "the control character U+001B"),
        (f"```yaml\n{CLEAN}```", "remove any lines of ```"),
        (CLEAN + "title: &a [*a]", "a section holds itself"),
        pytest.param(CLEAN + "title: " + "[\n" * 3000, "nested more than 20 deep", id="brackets"),
        ("", "holds no `key: value` lines"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(tmp_path, content, message):
    with pytest.raises(JobError, match=re.escape(message)):
        load(tmp_path, content)


def test_null_and_none_can_be_the_names_of_classes(tmp_path):
    job = load(tmp_path, WITH_MAP + "classes: {null: bare, 0: 'None', unknown: null, other: ~}")
    assert job.maps["m"].classes == {"null": "bare", "0": "None", "unknown": None, "other": None}


def test_a_submitted_job_keeps_a_class_called_none(tmp_path):
    (tmp_path / "a").write_text("labels")
    (tmp_path / "package").mkdir()
    package(load(tmp_path, WITH_MAP + "classes: {0: 'none', 1: null}"), tmp_path / "package")
    assert load_job(tmp_path / "package/job.yaml").maps["m"].classes == {"0": "none", "1": None}


def test_maps_can_share_keys_through_an_anchor(tmp_path):
    job = load(tmp_path, CLEAN + "maps: {a: &a {task: regression, labels: f, column: p}, b: {<<: *a, column: q}}")
    assert (job.maps["b"].labels, job.maps["b"].column) == ("f", "q")


def test_init_writes_a_job_that_is_valid_with_its_examples_switched_on_too(tmp_path):
    assert cli("init", tmp_path).exit_code == 0
    text = (tmp_path / "job.yaml").read_text()
    assert not load(tmp_path, text).maps
    assert list(load(tmp_path, re.sub(r"^# (?=[a-z]+:| )", "", text, flags=re.M)).maps) == ["crop", "yield"]


def test_init_never_overwrites(tmp_path):
    (tmp_path / "job.yaml").write_text("mine")
    assert cli("init", tmp_path).exit_code == 2
    assert (tmp_path / "job.yaml").read_text() == "mine"


def test_the_command_line_loads_no_heavy_library():
    code = "import sys, prestomap.pipeline.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "xarray", "pandas", "rasterio"} & set(loaded)
