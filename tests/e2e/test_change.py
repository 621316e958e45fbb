"""`change` on whole jobs over two synthetic years, in the second of which some fields have another cover."""

import copy
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import shapely

from prestomap import pipeline
from prestomap.pipeline.benchmarks.demo import catalog
from prestomap.pipeline.benchmarks.demo.landscape import COVERS, NAMES, Landscape
from prestomap.pipeline.errors import JobError, StaleError, UnfinishedError
from prestomap.pipeline.operations.currency import current_maps
from prestomap.pipeline.results.change import folder as change_folder
from prestomap.pipeline.results.change import lattice, text
from prestomap.pipeline.results.change.saved import latest_change
from prestomap.pipeline.results.published import PublishedMaps
from prestomap.stac.months import Month
from tests.support import storage
from tests.support.inline import without_ray
from tests.support.jobs import COLLECTIONS, class_names, cli, write_job

EARLIER = "2022-05_2022-08"
PRESENT = "2023-05_2023-08"
CROPS = ("wheat", "barley", "maize", "potato", "grass")


class TwoYears(Landscape):
    """In 2023 about a `share` of the fields of some `covers` have another of them. Every field has new dates."""

    def __init__(self, shape, share, covers=CROPS, **place):
        super().__init__(shape, **place)
        rng = np.random.default_rng([self.seed, 2023])
        first = copy.copy(self)
        second = copy.copy(self)
        parcels = len(first._cover_of_parcel)
        codes = [NAMES.index(name) for name in covers]
        second._cover_of_parcel = first._cover_of_parcel.copy()
        for parcel in np.flatnonzero(np.isin(first._cover_of_parcel, codes) & (rng.random(parcels) < share)):
            others = [code for code in codes if code != first._cover_of_parcel[parcel]]
            second._cover_of_parcel[parcel] = rng.choice(others)
        second._days_late_to_rise = rng.normal(0, 7, parcels)
        second._days_late_to_fall = rng.normal(0, 7, parcels)
        second.cover = second._cover_of_parcel[first._parcel_of_pixel]
        second.biomass = np.array([cover.tonnes for cover in COVERS.values()])[second.cover] * first._vigour
        self.years = {2022: first, 2023: second}
        self.changed = first.cover != second.cover

    def reflectance(self, day, band):
        return Landscape.reflectance(self.years[day.year], day, band)

    def backscatter(self, day, polarisation):
        return Landscape.backscatter(self.years[day.year], day, polarisation)


@dataclass
class Estate:
    """The scenes of both years from May on, and labels for each."""

    folder: Path
    land: TwoYears
    months: int

    @classmethod
    def write(cls, folder, land, months, labels, passes=2):
        both = [*Month(2022, 5).onwards(months), *Month(2023, 5).onwards(months)]
        catalog.write_catalog(folder / "catalog", land, both, optical_passes=passes, radar_passes=passes)
        catalog.write_region(folder / "region.geojson", land)
        for year, that_year in land.years.items():
            chosen = np.random.default_rng([land.seed, year]).choice(land.cover.size, labels, replace=False)
            catalog.write_labels(folder / f"{year}.csv", that_year, np.unravel_index(chosen, land.shape))
        return cls(folder, land, months)

    def map(self, year, column="cover", **changes):
        task = "regression" if column == "biomass" else "classification"
        labels = str(self.folder / f"{year}.csv")
        return {"task": task, "labels": labels, "column": column, "head": "linear", "features": "series"} | changes

    def run(self, folder, year, sensors=("s1",), **changes):
        """Jobs in one folder share an output."""
        location = str(self.folder / "catalog/catalog.json")
        job = {
            "region": {"file": str(self.folder / "region.geojson")},
            "period": {"start": f"{year}-05", "months": self.months},
            "sources": {
                kind: {"catalog": location, "collection": name} if kind in sensors else None
                for kind, name in COLLECTIONS.items()
            },
            "maps": {"cover": self.map(year)},
            "grid": {"tile": 64},
            "output": "out",
        }
        file = write_job(folder, job | changes).rename(folder / f"{year}.yaml")
        with without_ray():
            pipeline.map(file)
        return file

    def western_half(self):
        """As a job's region."""
        height, width = self.land.shape
        corner = self.land.transform
        file = self.folder / "west.geojson"
        catalog.write_region(file, Landscape((height, width // 2), left=corner.c, top=corner.f))
        return {"file": str(file)}


@pytest.fixture(scope="module")
def estate(tmp_path_factory):
    """Askew to the tiles, and across the corner of four windows of the smallest."""
    land = TwoYears((48, 64), 0.4, (*CROPS, "village"), left=498_900, top=5_404_400, seed=3)
    return Estate.write(tmp_path_factory.mktemp("estate"), land, months=4, labels=400)


@pytest.fixture(scope="module")
def job(estate, tmp_path_factory):
    """That of 2023. Its output has 2022 too."""
    folder = tmp_path_factory.mktemp("both")
    for year in (2022, 2023):
        maps = {"cover": estate.map(year), "biomass": estate.map(year, "biomass")}
        file = estate.run(folder, year, ("s2",), maps=maps)
    return file


def change(job, name="cover", since=2022, **options):
    with without_ray():
        return pipeline.change(job, name, since=since, **options)


def raster(result, name):
    [file] = [file for file in result.files if file.endswith(f"/{name}.tif")]
    return rasterio.open(f"{result.folder}/{file}")


def categories(result, name="transition"):
    """Each pixel's name, by the file's own legend."""
    with raster(result, name) as file:
        legend = {int(key.removeprefix("CLASS_")): name for key, name in file.tags(1).items() if "CLASS_" in key}
        return np.vectorize(lambda code: legend.get(code, ""), otypes=[object])(file.read(1))


def is_transition(names):
    return np.vectorize(lambda name: " -> " in name)(names)


def mapped(job, name="cover"):
    return class_names(pipeline.open_maps(job)[name].load())


def pixel_hectares(land):
    """On the ellipsoid."""
    area, _ = pyproj.Geod(ellps="WGS84").geometry_area_perimeter(shapely.orient_polygons(catalog.footprint(land)))
    return area / 10_000 / land.cover.size


def test_the_matrix_of_the_maps_is_their_cross_table_in_true_hectares(estate, job):
    result = change(job)
    transitions = result.transitions
    pixels = pd.crosstab(mapped(job.with_name("2022.yaml")).ravel(), mapped(job).ravel())
    expected = pixels.reindex(index=transitions.classes, columns=transitions.classes, fill_value=0).to_numpy()
    expected = expected * pixel_hectares(estate.land)
    np.testing.assert_allclose(transitions.mapped, expected, rtol=1e-4, atol=1e-4)
    assert transitions.disagreement_ha == pytest.approx(expected.sum() - expected.trace(), rel=1e-4)
    assert np.sum(transitions.estimated) == pytest.approx(expected.sum(), rel=1e-3)
    assert result.coverage.not_compared_ha == 0

    table = pd.read_csv(f"{result.folder}/matrix.csv", index_col=[0, 1])
    wheat = transitions.classes.index("wheat")
    maize = transitions.classes.index("maize")
    assert table.loc[("mapped", "wheat"), "to maize"] == pytest.approx(expected[wheat, maize], abs=1e-3)


def test_the_transition_map_shows_the_planted_change_and_little_of_the_noise(estate, job):
    land = estate.land
    result = change(job)
    names = categories(result)
    is_called = is_transition(names)
    covers = np.array(NAMES, object)
    truth = covers[land.years[2022].cover] + " -> " + covers[land.years[2023].cover]
    assert land.changed[is_called].mean() > 0.95
    assert (names == truth)[is_called].mean() > 0.8
    assert is_called[land.changed].mean() > 0.5
    assert result.transitions.confident_change_ha == pytest.approx(is_called.sum() * pixel_hectares(land), rel=1e-4)
    assert result.transitions.uncertain_ha == pytest.approx((names == "uncertain").sum() / 100, rel=1e-2)
    with raster(result, "change_probability") as file:
        probability = file.read(1) * file.scales[0]
    assert probability[is_called].min() >= 0.8
    assert probability.sum() * pixel_hectares(land) == pytest.approx(result.transitions.estimated_change_ha, rel=1e-3)
    with raster(result, "transition") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (file.transform, file.crs.to_epsg()) == (land.transform, land.epsg)
        assert len({file.colormap(1)[code] for code in np.unique(file.read(1))}) == len(np.unique(names))
        assert "uncertain" in Path(f"{file.name}.aux.xml").read_text()


def test_a_value_has_changed_where_its_two_intervals_do_not_meet(estate, job):
    before = pipeline.open_maps(job.with_name("2022.yaml")).load()
    after = pipeline.open_maps(job).load()
    is_up = (after["biomass_lower"] > before["biomass_upper"]).values
    is_down = (after["biomass_upper"] < before["biomass_lower"]).values
    result = change(job, "biomass")
    assert is_down.any()
    assert np.array_equal(
        categories(result, "direction"), np.select([is_up, is_down], ["up", "down"], "no clear change")
    )
    assert result.differences.up_ha == pytest.approx(is_up.sum() * pixel_hectares(estate.land), rel=1e-4)
    assert result.differences.down_ha == pytest.approx(is_down.sum() * pixel_hectares(estate.land), rel=1e-4)
    assert estate.land.changed[is_up | is_down].mean() > 0.8
    with raster(result, "difference") as file:
        assert np.array_equal(file.read(1), after["biomass"] - before["biomass"])


def test_the_earlier_period_can_be_named_in_many_ways(job):
    spellings = [EARLIER, "2022", "2022-05", "05/2022", "May 2022", job.with_name("2022.yaml"), job.with_name("out")]
    for since in [*spellings, job.parent / f"out/maps-{EARLIER}.zarr"]:
        assert change(job, since=since).before.period == EARLIER


@pytest.mark.parametrize("since", ["2019", "2022-06", "2022-05_2022-09", "last year", "2023", PRESENT, ""])
def test_a_period_that_is_not_there_lists_those_that_are(job, since):
    with pytest.raises(JobError, match=f"The other periods are: {EARLIER}"):
        change(job, since=since)


def test_a_later_period_or_the_same_maps_are_refused(job):
    with pytest.raises(JobError, match="later than the job's period"):
        change(job.with_name("2022.yaml"), since=2023)
    with pytest.raises(JobError, match="the job's own maps"):
        change(job, since=job)


def test_the_command_prints_figures_and_json(job):
    with without_ray():
        printed = cli("change", job, "--map", "cover", "--since", "2022").stdout
        values = cli("change", job, "--map", "biomass", "--since", "2022").stdout
        found = json.loads(cli("change", job, "--map", "cover", "--since", "2022", "--json").stdout)
        refused = cli("change", job, "--since", "2022")
    assert f"{found['transitions']['estimated_change_ha']:.1f} ha" in printed
    assert all(words in printed for words in ["Maps disagree", "Confident change", "May 2022 to August 2022", "wheat"])
    assert "No clear change" in values
    assert refused.exit_code == 2


def test_of_many_classes_only_the_largest_transitions_are_printed(job, monkeypatch):
    monkeypatch.setattr(text, "_MOST_CLASSES_IN_A_MATRIX", 2)
    result = change(job)
    table = pd.DataFrame(result.transitions.estimated, result.transitions.classes, result.transitions.classes).stack()
    before, after = table[[before != after for before, after in table.index]].idxmax()
    listed = [line for line in text.describe(result).splitlines() if " -> " in line]
    assert listed[0].endswith(f" ha  {before} -> {after}")


@pytest.mark.slow
def test_other_legends_and_regions_are_compared_where_they_can_be(estate, job, tmp_path):
    renamed = estate.map(2022, classes={"wheat": "WHEAT ", "potato": "=beet"})
    earlier = estate.run(tmp_path, 2022, ("s2",), maps={"cover": renamed}, region=estate.western_half())
    result = change(job, since=earlier)
    before = mapped(earlier)
    after = mapped(job)[:, :32]
    hectares = pixel_hectares(estate.land)
    lone = {(lone.name, lone.period): lone.hectares for lone in result.coverage.lone_classes}
    is_lone = (before == "=beet") | ~np.isin(after, result.transitions.classes)
    assert "wheat" in result.transitions.classes
    assert lone["=beet", EARLIER] == pytest.approx((before == "=beet").sum() * hectares, rel=1e-4)
    assert lone["potato", PRESENT] == pytest.approx((after == "potato").sum() * hectares, rel=1e-4)
    assert result.coverage.not_comparable_ha == pytest.approx(is_lone.sum() * hectares, rel=1e-4)
    assert result.coverage.not_compared_ha == pytest.approx(48 * 32 * hectares, rel=1e-4)
    assert np.array_equal(categories(result) == "not compared", np.hstack([is_lone, np.ones_like(is_lone)]))
    with pytest.raises(JobError, match=r"no map biomass of 2022.*That period has: cover"):
        change(job, "biomass", since=earlier)


def test_a_folder_of_the_user_is_left_alone(job, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(JobError, match="already holds something else"):
            change(job, to=taken)
    result = change(job, to=tmp_path / "new")
    with pytest.raises(JobError, match="the change between other maps"):
        change(job, "biomass", to=tmp_path / "new")

    (tmp_path / "new/matrix.csv").write_text("my sums")
    Path(result.folder, result.files[0]).unlink()
    assert change(job, to=tmp_path / "new") == result
    assert Path(result.folder, result.files[0]).exists()
    assert (tmp_path / "new/matrix.csv").read_text() == "my sums"


def test_a_failed_run_leaves_no_summary_and_the_next_finishes_it(job, tmp_path, monkeypatch):
    write_raster = change_folder.write_raster

    def fail_on_probabilities(tile, layer, *arguments):
        if layer.role == "probability":
            raise ConnectionError("cut")
        write_raster(tile, layer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(change_folder, "write_raster", fail_on_probabilities)
        with pytest.raises(UnfinishedError, match="cut"):
            change(job, to=tmp_path)
    assert not (tmp_path / "change.json").exists()
    assert not (tmp_path / "matrix.csv").exists()
    assert change(job, to=tmp_path).transitions == change(job).transitions


def test_files_are_taken_back_if_a_map_changed_while_they_were_written(job, tmp_path, monkeypatch):
    def check_unchanged(maps):
        if list(tmp_path.rglob("*.tif")):
            raise StaleError("A run changed the maps")

    monkeypatch.setattr(PublishedMaps, "check_unchanged", check_unchanged)
    with pytest.raises(StaleError):
        change(job, to=tmp_path)
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["prestomap-change.json"]


def latest(job):
    with current_maps(pipeline.load_job(job), as_stored=True) as maps:
        return latest_change(maps, "cover")


@pytest.mark.slow
def test_the_saved_summary_moves_with_the_output_and_ends_with_either_map(estate, job, tmp_path):
    result = change(job)
    pipeline.report(job)
    assert (
        f"about <b>{result.transitions.estimated_change_ha:,.1f} ha</b>" in (job.parent / "out/report.html").read_text()
    )
    moved = shutil.copytree(job.parent, tmp_path / "moved") / job.name
    assert latest(moved) == replace(result, folder=result.folder.replace(str(job.parent), str(moved.parent)))

    estate.run(moved.parent, 2022, ("s2",), maps={"cover": estate.map(2022, smooth=10)})
    assert latest(moved) is None
    again = change(moved)
    assert Path(again.folder).name != Path(result.folder).name
    assert again.transitions.estimated_change_ha == pytest.approx(result.transitions.estimated_change_ha, rel=1e-3)

    moved.write_text(moved.read_text().replace("column: cover", "column: cover\n    smooth: 10"))
    with pytest.raises(StaleError):
        change(moved)
    assert change(moved, as_stored=True) == again
    with without_ray():
        pipeline.map(moved)
    assert latest(moved) is None


@pytest.mark.slow
def test_results_do_not_depend_on_the_tile_size(estate, job, tmp_path, monkeypatch):
    for year in (2022, 2023):
        small = estate.run(tmp_path, year, ("s2",), grid={"tile": 32})
    monkeypatch.setattr(lattice, "_PROBABILITIES", 0)
    monkeypatch.setattr(lattice, "_FEWEST_PIXELS", 500)
    expected = change(job, to=tmp_path / "large")
    for result in (change(small), change(small, since=job.with_name("2022.yaml"), to=tmp_path / "mixed")):
        assert np.array_equal(categories(result), categories(expected))
        np.testing.assert_allclose(result.transitions.estimated, expected.transitions.estimated, atol=2e-3)


@pytest.mark.slow
def test_maps_that_cannot_be_compared_name_the_cause(estate, job, tmp_path):
    one_shared = {name: "other" for name in NAMES if name != "wheat"}
    causes = {
        r"has values, and cover of .* has classes": {"maps": {"cover": estate.map(2022, "biomass")}},
        "is multi-label": {"maps": {"cover": estate.map(2022, task="multilabel")}},
        "share only the class wheat": {"maps": {"cover": estate.map(2022, classes=one_shared)}},
        "has pixels of 20 m": {"grid": {"tile": 128, "resolution": 20}},
        "is in EPSG:3035": {"grid": {"tile": 128, "crs": "EPSG:3035"}},
    }
    for index, (cause, changes) in enumerate(causes.items()):
        with pytest.raises(JobError, match=cause):
            change(job, since=estate.run(tmp_path / str(index), 2022, **changes))

    elsewhere = Estate.write(tmp_path / "elsewhere", TwoYears((40, 40), 0, left=499_600), months=4, labels=200)
    with pytest.raises(JobError, match="regions do not overlap"):
        change(job, since=elsewhere.run(elsewhere.folder, 2022))


@pytest.mark.slow
def test_other_months_give_a_warning_and_make_a_year_ambiguous(estate, job, tmp_path):
    copied = shutil.copytree(job.parent, tmp_path / "copy") / job.name
    estate.run(copied.parent, 2022, ("s2",), period={"start": "2022-06", "months": 3})
    with pytest.raises(JobError, match=f"can mean {EARLIER} or 2022-06_2022-08"):
        change(copied)
    assert "different calendar months" in change(copied, since="2022-06").warnings[0]
    assert change(copied, since="2022-05").warnings == []


@pytest.mark.slow
def test_masked_land_is_not_compared_and_a_formula_stays_text(estate, tmp_path):
    profile = {"width": 32, "height": 48, "count": 1, "dtype": "uint8", "transform": estate.land.transform}
    with rasterio.open(tmp_path / "west.tif", "w", crs=estate.land.epsg, **profile) as file:
        file.write(np.ones((48, 32), np.uint8), 1)
    for year, mask in [(2022, None), (2023, {"raster": "west.tif"})]:
        masked = estate.run(tmp_path, year, maps={"cover": estate.map(year, classes={"wheat": "=1+1"})}, mask=mask)
    result = change(masked)
    assert result.coverage.not_compared_ha == pytest.approx(48 * 32 * pixel_hectares(estate.land), rel=1e-4)
    assert "mapped,'=1+1," in Path(result.folder, "matrix.csv").read_text()


@pytest.mark.slow
def test_a_region_in_two_zones_is_counted_once(tmp_path):
    x, y = pyproj.Transformer.from_crs(4326, 32631, always_xy=True).transform(6, 48.8)
    land = TwoYears((60, 80), 0.3, left=round(x, -1) - 400, top=round(y, -1) + 300)
    estate = Estate.write(tmp_path, land, months=4, labels=400)
    for year in (2022, 2023):
        job = estate.run(tmp_path, year)
    result = change(job)
    assert {file[:6] for file in result.files} == {"utm31n", "utm32n", "matrix"}
    in_all = result.coverage.compared_ha + result.coverage.not_compared_ha + result.coverage.not_comparable_ha
    assert in_all == pytest.approx(land.cover.size * pixel_hectares(land), rel=0.005)


@pytest.mark.slow
def test_an_output_in_an_object_store_gives_the_same(estate, job, tmp_path):
    with storage.SERVERS["s3"]() as served, served.in_environment() as bucket:
        for year in (2022, 2023):
            remote = estate.run(tmp_path, year, ("s2",), output=f"{bucket.url}/change")
        result = change(remote)
        assert result.folder.startswith("s3://")
        assert change(remote) == result == latest(remote)
    np.testing.assert_allclose(result.transitions.estimated, change(job).transitions.estimated, atol=2e-3)


@pytest.mark.slow
def test_it_runs_on_ray(job, ray_cluster, tmp_path):
    for name in ("cover", "biomass"):
        result = pipeline.change(job, name, since=2022, to=tmp_path / name)
        assert result.coverage.compared_ha == pytest.approx(change(job, name).coverage.compared_ha)


def measure(estate, folder, sensors):
    """In hectares, but for the maps' accuracy."""
    land = estate.land
    accuracies = []
    for year, that_year in land.years.items():
        job = estate.run(folder, year, sensors, grid={"tile": 256})
        accuracies.append((mapped(job) == np.array(NAMES)[that_year.cover]).mean())
    result = change(job)
    names = categories(result)
    return {
        "accuracy": np.mean(accuracies),
        "compared": result.coverage.compared_ha,
        "planted": land.changed[names != "not compared"].sum() * pixel_hectares(land),
        "disagree": result.transitions.disagreement_ha,
        "estimated": result.transitions.estimated_change_ha,
        "confident": result.transitions.confident_change_ha,
        "wrongly confident": (is_transition(names) & ~land.changed).sum() * pixel_hectares(land),
        "power": result.transitions.power,
    }


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.2, 0], ids=["changed", "unchanged"])
def test_the_planted_area_is_found(share, tmp_path):
    """With -s it prints the figures of docs/change.md. A landscape has few changed fields, so six are added up.

    Speckle makes radar's errors those of single pixels. From two optical months, whole fields look like another crop.
    """
    rows = {}
    for seed in range(101, 107):
        estate = Estate.write(tmp_path / str(seed), TwoYears((200, 200), share, seed=seed), months=5, labels=1000)
        rows["good", seed] = measure(estate, estate.folder / "good", ("s2", "s1"))
        rows["radar", seed] = measure(estate, estate.folder / "radar", ("s1",))
        rows["two months", seed] = measure(replace(estate, months=2), estate.folder / "short", ("s2",))
    table = pd.DataFrame(rows).T.sort_index()
    means = table.groupby(level=0).mean()
    print(f"\n{table.round(2).to_string()}\n{means.round(2).to_string()}")
    for quality, tolerance in {"good": 0.1, "radar": 0.2, "two months": 0.5}.items():
        mean = means.loc[quality]
        allowed = tolerance * mean["planted"] if share else 0.03 * mean["compared"]
        assert mean["estimated"] == pytest.approx(mean["planted"], abs=allowed)
        assert mean["wrongly confident"] < 0.01 * mean["compared"]
