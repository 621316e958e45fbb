"""Last year's labels teach this year's map, and one of the two lacks something. The scenes are synthetic."""

import json
import shutil

import numpy as np
import pytest
import rasterio

from prestomap import pipeline
from prestomap.pipeline.benchmarks.demo.landscape import NAMES, Landscape
from tests.support.jobs import Farm, class_names, cli

pytestmark = pytest.mark.usefixtures("no_ray")

LAST_YEAR = {"start": "2023-04", "months": 6}
WEST = np.s_[:, :32]
EAST = np.s_[:, 32:]


@pytest.fixture(scope="module")
def estate(tmp_path_factory):
    """It spans two of the 100 km squares that each choose a radar direction."""
    land = Landscape((64, 64), left=499_680, top=5_404_160)
    return Farm.write(tmp_path_factory.mktemp("seasons"), land, months=18, labels=400)


@pytest.fixture
def own(estate, tmp_path):
    shutil.copytree(estate.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("out"))
    return Farm(tmp_path, estate.land)


def job_of(farm, folder, months=6, absent=(), kinds=("s2", "s1"), cover=None, start="2024-04"):
    """Without the scenes whose ids start with one of `absent`."""
    sources = farm.sources(*kinds)
    ids = [path.stem for path in farm.folder.glob("catalog/sentinel*/S?_*.json")]
    for kind in kinds:
        sources[kind]["exclude"] = [name for name in ids if name.startswith(absent) and name[1] == kind[1]]
    maps = {"cover": cover or farm.map(label_period=LAST_YEAR)}
    return farm.job(folder, period={"start": start, "months": months}, sources=sources, maps=maps, grid={"tile": 128})


def right(farm, folder):
    return class_names(farm.read(folder / "out/maps.zarr").cover) == np.array(NAMES)[farm.land.cover]


def summer(year, sources="12"):
    return tuple(f"S{source}_{year}0{month}" for source in sources for month in (7, 8, 9))


@pytest.fixture(scope="module")
def short(estate, tmp_path_factory):
    """A job of April to June alone."""
    pipeline.map(job_of(estate, folder := tmp_path_factory.mktemp("short"), months=3))
    return folder


@pytest.fixture(scope="module")
def whole(estate, tmp_path_factory):
    pipeline.map(job_of(estate, folder := tmp_path_factory.mktemp("whole")))
    return folder


@pytest.mark.slow
def test_a_season_that_is_rerun_as_months_arrive_equals_a_job_of_just_those_months(estate, short, whole, tmp_path):
    result = cli("run", job_of(estate, tmp_path, absent=summer(2024)))
    assert (right(estate, tmp_path) == right(estate, short)).all()
    assert right(estate, tmp_path).mean() > 0.7
    report = (tmp_path / "out/report.html").read_text()
    for text in (result.stdout, report):
        assert "cross-validated on labels of April 2023 to September 2023" in text
        assert "of the map is unlike any label" in text
    assert "The mapped period lacks Sentinel-1 and Sentinel-2 for July, August, September" in report
    assert "assume that the labels are representative" in report

    pipeline.map(job_of(estate, tmp_path))
    assert (right(estate, tmp_path) == right(estate, whole)).all()


def test_what_the_labels_period_lacks_is_named_and_hidden_from_the_map(estate, short, tmp_path):
    result = pipeline.map(job_of(estate, tmp_path, absent=summer(2023)))
    assert result.stages["plan"]["sources"]["s2"]["empty_label_months"] == ["2023-07", "2023-08", "2023-09"]
    assert "in the labels' period" in " ".join(result.warnings)
    assert (right(estate, tmp_path) == right(estate, short)).all()


@pytest.mark.slow
def test_a_source_that_stops_mid_season_costs_only_what_it_would_have_told(estate, short, tmp_path):
    about = pipeline.map(job_of(estate, tmp_path, absent=summer(2024, "2"))).stages["fit"]["cover"]
    assert about["gaps"]["map_lacks"] == {"s2": ["July", "August", "September"]}
    assert right(estate, tmp_path).mean() >= right(estate, short).mean() - 0.02


@pytest.mark.slow
def test_a_part_of_the_region_that_lacks_the_summer_is_mapped_as_a_shorter_season(own, short, whole):
    for scene in (each for start in summer(2024) for each in own.folder.glob(f"catalog/*/{start}??")):
        for path in scene.glob("[SV]*.tif"):
            with rasterio.open(path, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as file:
                values = file.read(1)
                values[:, : file.width // 2] = 9 if path.stem == "SCL" else 0
                file.write(values, 1)
    (part,) = pipeline.map(job_of(own, own.folder)).stages["fit"]["cover"]["gaps"]["parts"]
    assert part["share"] == pytest.approx(0.5, abs=0.05)
    assert right(own, own.folder)[WEST].mean() >= right(own, short)[WEST].mean() - 0.02
    assert right(own, own.folder)[EAST].mean() >= right(own, whole)[EAST].mean() - 0.02


def fitted(whole):
    return {"fitted": str(whole / "out/heads/2024-04_2024-09/cover.safetensors")}


def test_another_jobs_head_maps_the_same_inputs_and_is_refused_for_half_a_season(estate, whole, tmp_path):
    result = pipeline.run(job_of(estate, tmp_path, cover=fitted(whole)))
    assert (right(estate, tmp_path) == right(estate, whole)).all()
    assert "another job's labels" in result.stages["map"]["headlines"]["cover"]
    with pytest.raises(pipeline.JobError, match="fitted with Sentinel-2 for 2024-07, 2024-08, 2024-09, which 100%"):
        pipeline.map(job_of(estate, tmp_path, cover=fitted(whole), absent=summer(2024, "2")))
    assert (right(estate, tmp_path) == right(estate, whole)).all()


def test_another_jobs_head_is_refused_for_another_radar_direction(own, whole):
    for path in own.folder.glob("catalog/sentinel-1-rtc/S1_*.json"):
        path.write_text(path.read_text().replace("ascending", "descending"))
    with pytest.raises(pipeline.JobError, match="fitted with ascending radar, and this job has descending"):
        pipeline.map(job_of(own, own.folder, cover=fitted(whole)))
    assert not (own.folder / "out/cube.zarr").exists()


@pytest.mark.slow
def test_radar_of_a_direction_that_no_label_has_is_hidden(own):
    """In the east, passes descend and everything looks 6 dB brighter. All the labels are in the west."""
    radar = own.folder / "catalog/sentinel-1-rtc"
    listing = json.loads((radar / "collection.json").read_text())
    edge = 3.0  # The central meridian, where the squares meet.
    for path in list(radar.glob("S1_2024*.json")):
        item = json.loads(path.read_text())
        west, south, east, north = item["bbox"]
        for direction, left, right_edge, scale in (("ascending", west, edge, 1), ("descending", edge, east, 4)):
            ring = [[left, south], [right_edge, south], [right_edge, north], [left, north], [left, south]]
            half = item | {"id": f"{item['id']}{direction}", "geometry": {"type": "Polygon", "coordinates": [ring]}}
            half["properties"] = item["properties"] | {"sat:orbit_state": direction}
            half["assets"] = {key: asset | {"raster:scale": scale} for key, asset in item["assets"].items()}
            (radar / f"{direction}{path.name}").write_text(json.dumps(half))
            listing["links"].append({"rel": "item", "href": f"./{direction}{path.name}"})
    listing["links"] = [link for link in listing["links"] if not link["href"].startswith("./S1_2024")]
    (radar / "collection.json").write_text(json.dumps(listing))
    lines = (own.folder / "points.csv").read_text().splitlines()
    (own.folder / "points.csv").write_text("\n".join(line for line in lines if not line.startswith("3.")))

    about = pipeline.map(job_of(own, own.folder, cover=own.map())).stages["fit"]["cover"]
    assert about["inputs"]["radar directions"] == ["ascending"]
    assert [list(part["lacks"]) for part in about["gaps"]["parts"]] == [["s1"]]
    pipeline.map(job_of(own, optical := own.folder / "optical", kinds=("s2",), cover=own.map()))
    assert right(own, own.folder)[EAST].mean() == pytest.approx(right(own, optical)[EAST].mean(), abs=0.02)
