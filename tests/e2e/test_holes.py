"""Jobs whose sources lack files, places or an answer. The scenes are synthetic."""

import json
import shutil

import geopandas as gpd
import numpy as np
import pytest
import shapely
import xarray as xr

from prestomap import pipeline
from prestomap.models.heads.head import Head
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.stac.raster import transformer
from tests.support import scenes
from tests.support.inline import after, killed_at
from tests.support.jobs import Farm, cli, read, write_job
from tests.support.provider import API, Holdings, provider, rehearsal
from tests.support.servers import Reply, file_reply, serve

pytestmark = pytest.mark.usefixtures("no_ray")

LEFT, TOP = 499_840, 5_404_160
LAND = Landscape((32, 48), left=LEFT, top=TOP)


@pytest.fixture(scope="module")
def small_farm(tmp_path_factory):
    return Farm.write(tmp_path_factory.mktemp("farm"), LAND, labels=60)


def remote_job(farm, folder, fake, s2=None, **changes):
    keys = {
        "sources": {"s2": s2 or {}, "s1": None, "weather": None, "dem": None},
        "period": {"start": "2023-06", "months": 1},
        "maps": {"cover": farm.map(features="series")},
        "network": fake.network,
        "grid": {"tile": 16},
    }
    return farm.job(folder, **keys | changes)


def lose(fake, *texts):
    for url in [url for url in fake.holdings.files if any(text in url for text in texts)]:
        del fake.holdings.files[url]


@pytest.mark.parametrize("keep", [True, False])
def test_a_scene_that_has_lost_a_file_is_dropped_as_if_excluded_and_every_run_names_it(small_farm, tmp_path, keep):
    with provider(small_farm, tmp_path) as fake:
        lose(fake, "S2_20230615/B11")
        job = remote_job(small_farm, tmp_path, fake, cube={"keep": keep})
        results = [pipeline.run(job), pipeline.run(job)]
        assert pipeline.status(job).complete
        dropped = read(tmp_path / "out/maps.zarr")
        assert "S2_20230615" in (tmp_path / "out/report.html").read_text()

        excluded = pipeline.run(remote_job(small_farm, tmp_path, fake, {"exclude": "S2_20230615"}, cube={"keep": keep}))
    for result in results:
        assert "B11.tif answered HTTP 404" in result.stages["cube"]["dropped"]["S2_20230615"]
        assert any("S2_20230615 is left out of 2023-06" in warning for warning in result.warnings)
    assert (results[1].stages["map"]["made"], "dropped" in excluded.stages["cube"]) == (0, False)
    xr.testing.assert_equal(dropped, read(tmp_path / "out/maps.zarr"))


def test_a_dropped_scene_that_is_back_is_read_on_request(small_farm, tmp_path):
    with provider(small_farm, tmp_path) as fake:
        files = dict(fake.holdings.files)
        lose(fake, "S2_20230615/SCL")
        job = remote_job(small_farm, tmp_path, fake, maps={})
        pipeline.run(job)
        without = pipeline.open_cube(job).s2_count.values
        fake.holdings.files = files
        assert pipeline.run(job, redo="cube", month="2023-06").warnings == []
    assert (pipeline.open_cube(job).s2_count.values - without).max() == 1


def test_a_local_file_that_is_put_back_is_read_by_the_next_run(small_farm, tmp_path):
    farm = Farm(shutil.copytree(small_farm.folder, tmp_path / "farm"), LAND)
    job = farm.job(tmp_path, sources=farm.sources("s2"), maps={})
    band = farm.folder / "catalog/sentinel-2-l2a/S2_20230615/B04.tif"
    band.rename(tmp_path / "away.tif")
    assert list(pipeline.run(job).stages["cube"]["dropped"]) == ["S2_20230615"]
    without = pipeline.open_cube(job).s2_count.values
    (tmp_path / "away.tif").rename(band)
    assert pipeline.run(job).warnings == []
    assert (pipeline.open_cube(job).s2_count.values - without).max() == 1


def test_tiles_that_lose_most_of_a_months_scenes_fail(small_farm, tmp_path):
    with provider(small_farm, tmp_path) as fake:
        lose(fake, *sorted(url for url in fake.holdings.files if "S2_202306" in url and "SCL" in url)[:2])
        result = cli("run", remote_job(small_farm, tmp_path, fake))
    assert result.exit_code == 1
    assert "Too few other scenes of the month" in result.stderr
    assert not (tmp_path / "out/maps.zarr").exists()


@pytest.mark.parametrize("status", [403, 429, 500])
def test_a_refusal_drops_no_scene_and_is_not_tried_again_for_each_tile(small_farm, tmp_path, status):
    with provider(small_farm, tmp_path) as fake:
        fake.before = lambda request: Reply(status=status) if "S2_20230615/SCL" in request.path else None
        fake.network["attempts"] = 2
        with pytest.raises(pipeline.UnfinishedError, match=f"6 of 6 tiles failed(?s:.*)SCL.tif answered HTTP {status}"):
            pipeline.cube(remote_job(small_farm, tmp_path, fake))
    assert 2 <= sum("S2_20230615/SCL" in request.path for request in fake.requests) <= 12
    assert not list(tmp_path.glob("out/plan/dropped/*"))


def strip(west, east):
    """Of the landscape's width, in longitude and latitude, with room to spare at its other edges."""
    left, right = LEFT + 480 * west, LEFT + 480 * east
    corners = [left, right, right, left], [TOP + 99] * 2 + [TOP - 420] * 2
    return shapely.Polygon(np.column_stack(transformer(LAND.epsg, 4326).transform(*corners)))


def radar_job(farm, folder, passes, s1=None, **changes):
    """`passes` has each one's date, direction, power and outline."""
    place = (LAND.epsg, LEFT, TOP)
    items = [
        scenes.radar_item(folder, day, np.full(LAND.shape, power), direction, place, time=day, outline=outline)
        for day, direction, power, outline in passes
    ]
    catalog = {"catalog": scenes.write_catalog(folder / "radar", items)}
    sources = {"s2": None, "s1": catalog | (s1 or {}), "weather": None, "dem": None}
    keys = {"sources": sources, "period": {"start": "2023-06", "months": 2}, "maps": {}, "grid": {"tile": 16}}
    return farm.job(folder, **keys | changes)


TWO_DIRECTIONS = [
    ("2023-06-05", "ascending", 0.1, strip(-0.2, 0.75)),
    ("2023-07-05", "ascending", 0.1, strip(-0.2, 0.75)),
    ("2023-06-08", "descending", 0.01, strip(0.5, 1.2)),
]


def test_the_other_radar_direction_fills_only_where_the_chosen_one_never_passes(small_farm, tmp_path):
    job = radar_job(small_farm, tmp_path, TWO_DIRECTIONS)
    pipeline.cube(job)
    expected = np.where(np.arange(48) < 36, -10, [[-20], [np.nan]])
    np.testing.assert_allclose(pipeline.open_cube(job).VV[:, 9], expected, atol=0.01)

    # Were the pixels to change over now, their months would mix the two.
    further = ("2023-07-17", "ascending", 0.1, strip(-0.2, 1.2))
    pipeline.cube(radar_job(small_farm, tmp_path, [*TWO_DIRECTIONS, further]))
    np.testing.assert_allclose(pipeline.open_cube(job).VV[:, 9], expected, atol=0.01)


def test_a_head_knows_that_it_has_learnt_both_directions_of_a_filled_square(small_farm, tmp_path):
    pipeline.fit(radar_job(small_farm, tmp_path, TWO_DIRECTIONS, maps={"cover": small_farm.map(features="series")}))
    [head] = tmp_path.glob("out/heads/*/cover.safetensors")
    assert Head.from_bytes(head.read_bytes(), "").card.radar_directions == ("ascending", "descending")


def test_a_direction_that_the_job_forces_is_never_filled(small_farm, tmp_path):
    job = radar_job(small_farm, tmp_path, TWO_DIRECTIONS, {"direction": "ascending"})
    pipeline.cube(job)
    assert pipeline.open_cube(job).VV[..., 38:].isnull().all()


def test_the_plan_and_the_report_give_the_share_and_the_months_that_a_source_lacks(small_farm, tmp_path):
    passes = [("2023-06-05", "ascending", 0.1, strip(-0.2, 0.75)), ("2023-07-05", "ascending", 0.1, strip(-0.2, 0.5))]
    period = {"start": "2023-06", "months": 3}
    job = radar_job(small_farm, tmp_path, passes, period=period, maps={"cover": small_farm.map(features="series")})
    result = pipeline.plan(job)
    radar = result.stages["plan"]["sources"]["s1"]
    assert (radar["never_covered"], radar["holes"]) == (
        pytest.approx(0.25, abs=0.005),
        {"2023-07": pytest.approx(0.5, abs=0.005)},
    )
    lacks = "25% of the region throughout; 50% of the region in 2023-07; 100% of the region in 2023-08"
    assert any(lacks in warning and "`s1: null`" in warning for warning in result.warnings)
    pipeline.run(job)
    assert f"<td>{lacks}</td>" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("settings", "never_covered", "holes"),
    [({}, 0, {"2023-07": 1}), ({"direction": "descending"}, 0.5, {"2023-06": 1})],
)
def test_radar_of_the_direction_that_is_not_used_fills_no_hole(small_farm, tmp_path, settings, never_covered, holes):
    passes = [("2023-06-05", "ascending", 0.1, strip(-0.2, 1.2)), ("2023-07-05", "descending", 0.1, strip(0.5, 1.2))]
    radar = pipeline.plan(radar_job(small_farm, tmp_path, passes, settings)).stages["plan"]["sources"]["s1"]
    assert (radar["never_covered"], radar["holes"]) == (pytest.approx(never_covered, abs=0.005), holes)


def test_a_region_without_the_default_elevation_is_told_of_nasadem(tmp_path):
    with rehearsal(Holdings()) as fake:
        sources = {"s2": None, "s1": None, "weather": None}
        job = {"region": {"bbox": [44.5, 40.1, 44.6, 40.2]}, "period": {"start": "2023-01"}, "sources": sources}
        result = cli("plan", write_job(tmp_path, job | {"network": fake.network, "output": "out"}))
    assert (result.exit_code, "collection: nasadem" in result.stderr) == (2, True)


@pytest.fixture
def scattered(tmp_path):
    """A job of nine blocks with a scene each, and its provider."""
    squares = [shapely.box(lon, lat, lon + 0.01, lat + 0.01) for lon in (3, 9, 15) for lat in (10, 20, 30)]
    gpd.GeoSeries(squares, crs=4326).to_file(tmp_path / "region.gpkg")
    asset = {"data": {"href": "https://host/a.tif"}}
    items = [scenes.item(f"dem{number}", asset, outline=square.buffer(0.1)) for number, square in enumerate(squares)]
    with rehearsal(Holdings({(API, "cop-dem-glo-30"): items})) as fake:
        job = {
            "region": {"file": "region.gpkg"},
            "period": {"start": "2023-01"},
            "sources": {"s2": None, "s1": None, "weather": None},
            "network": fake.network | {"attempts": 1},
            "output": "out",
        }
        yield write_job(tmp_path, job), fake


def blocks_asked(fake):
    boxes = [json.dumps(request.body["bbox"]) for request in fake.requests if request.body]
    fake.requests.clear()
    return boxes


def test_a_search_that_is_killed_at_any_point_repeats_no_finished_block(scattered, tmp_path):
    job, fake = scattered
    whole = pipeline.plan(job).stages["plan"]["sources"]
    blocks = len(blocks_asked(fake))
    assert blocks >= 9
    saved_before_the_kill = set()
    for changes in range(2 * blocks + 5):
        shutil.rmtree(tmp_path / "out")
        with killed_at(after(changes)):
            pipeline.plan(job)
        finished = len(list(tmp_path.glob("out/plan/summaries/search/dem/**/*.summary")))
        is_under_way = (tmp_path / "out/plan/searching.json").exists()
        blocks_asked(fake)
        assert pipeline.plan(job).stages["plan"]["sources"] == whole
        if is_under_way:
            assert len(blocks_asked(fake)) == blocks - finished
            saved_before_the_kill.add(finished)
    assert len(saved_before_the_kill) > blocks / 2


def test_a_search_that_failed_goes_on_where_it_was_and_the_next_one_asks_anew(scattered):
    job, fake = scattered
    fake.before = lambda request: Reply(status=503) if request.body and request.body["bbox"][0] > 12 else None
    assert cli("plan", job).exit_code != 0
    answered = {box for box in blocks_asked(fake) if json.loads(box)[0] < 12}
    fake.before = lambda request: None
    pipeline.plan(job)
    assert answered
    assert answered.isdisjoint(blocks_asked(fake))
    pipeline.plan(job)
    assert answered < set(blocks_asked(fake))


def test_a_private_catalogue_and_mask_are_read_with_a_sas_token_and_stay_current_with_the_next(small_farm, tmp_path):
    farm = Farm(shutil.copytree(small_farm.folder, tmp_path / "farm"), LAND)
    scenes.write_raster(farm.folder / "mask.tif", np.tile(np.uint8([0, 1]), (32, 24)), left=LEFT, top=TOP)
    container = "mine.blob.core.windows.net/farm"

    def respond(request):
        is_signed = request.query.get("sig", "").startswith("hush")
        path = farm.folder / request.path.removeprefix(f"/{container}/")
        return file_reply(path, request) if is_signed else Reply(status=403)

    def job_with(token):
        sources = farm.sources("s2")
        sources["s2"]["catalog"] = f"https://{container}/catalog/catalog.json?se=2999-01-01&sig={token}"
        mask = {"raster": f"https://{container}/mask.tif?se=2999-01-01&sig={token}"}
        keys = {"period": {"start": "2023-06", "months": 1}, "maps": {"cover": farm.map(features="series")}}
        return farm.job(
            tmp_path, sources=sources, mask=mask, network={"mirrors": {"https://": f"{server.url}/"}}, **keys
        )

    with serve(respond) as server:
        pipeline.run(job_with("hush1"))
        assert pipeline.status(job_with("hush2")).complete
    cover = pipeline.open_maps(job_with("hush2")).cover
    assert (cover[:, ::2].count(), cover[:, 1::2].count() > 500) == (0, True)
    assert not any(b"hush" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
