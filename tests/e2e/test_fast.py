"""Fast mode against exact mode, on every pixel."""

from dataclasses import replace

import numpy as np
import pytest

from prestomap import pipeline
from prestomap.models.fast.tuning import Promise
from prestomap.pipeline.benchmarks.demo.landscape import Landscape
from prestomap.pipeline.methods.pixel import distil
from tests.support.jobs import Farm, class_names

pytestmark = pytest.mark.usefixtures("no_ray")

FAST = {"mode": "fast", "agreement": 0.98, "sample": 3000}


@pytest.fixture(scope="module")
def estate(tmp_path_factory):
    return Farm.write(tmp_path_factory.mktemp("estate"), Landscape((160, 200)), months=4, labels=300)


@pytest.fixture(scope="module")
def both(estate, tmp_path_factory):
    folder, common = tmp_path_factory.mktemp("fast"), {"grid": {"tile": 128}, "embeddings": True}
    pipeline.map(estate.job(folder, **common))
    exact = estate.read(folder / "out/maps.zarr")
    audits = pipeline.map(job := estate.job(folder, **common, inference=FAST)).stages["map"]["fast"]
    return exact, estate.read(folder / "out/maps.zarr"), audits, job


def test_the_whole_map_agrees_as_promised_and_as_audited(both):
    exact, fast, audits, _ = both
    agreement = float((fast.cover == exact.cover).mean())
    assert agreement >= 0.98
    assert audits["cover"]["lower_bound"] >= 0.98
    assert audits["cover"]["agreement"] == pytest.approx(agreement, abs=0.01)
    assert (abs(fast.biomass - exact.biomass) <= audits["biomass"]["tolerance"]).mean() >= 0.98


def test_every_class_agrees_as_promised(both):
    exact, fast, audits, _ = both
    for name, found in audits["cover"]["classes"].items():
        assert (class_names(fast.cover)[class_names(exact.cover) == name] == name).mean() >= 0.98
        assert found["lower_bound"] >= 0.98 or not found["judged"]


def test_a_layer_says_which_model_made_each_pixel(both):
    exact, fast, *_ = both
    passed_on = fast.biomass_model.values == 0
    assert 0 < passed_on.mean() < 0.5
    np.testing.assert_allclose(fast.biomass.values[passed_on], exact.biomass.values[passed_on], atol=0.05)
    # At the ends of the labels' range, both models are bounded to the same value.
    unbounded = ((exact.biomass.min() < exact.biomass) & (exact.biomass < exact.biomass.max())).values
    assert (fast.biomass.values != exact.biomass.values)[~passed_on & unbounded].mean() > 0.99


def test_fast_embeddings_are_marked_with_their_error(both):
    exact, fast, *_ = both
    one, other = (each.embedding.values / np.linalg.norm(each.embedding, axis=0) for each in (exact, fast))
    assert fast.embedding.attrs["approximate"]
    assert "approximate" not in exact.embedding.attrs
    assert fast.embedding.attrs["audit"]["mean_error"] == pytest.approx(1 - (one * other).sum(0).mean(), abs=5e-4)


def test_a_rerun_distils_and_maps_nothing(both):
    assert pipeline.map(both[3]).stages["map"]["made"] == 0


@pytest.mark.slow
def test_a_student_that_misses_its_audit_is_never_used(estate, both, monkeypatch):
    def by_a_stricter_rule(self, steps, *arguments):
        """So small a sample cannot prove that nearly every pixel agrees."""
        strict = [replace(step, lesson=replace(step.lesson, promise=Promise(0.99999, 1000, 0.01))) for step in steps]
        return audit(self, strict, *arguments)

    folder = both[3].parent
    audit = distil._Sampler.audit
    monkeypatch.setattr(distil._Sampler, "audit", by_a_stricter_rule)
    settings = {"grid": {"tile": 128}, "maps": {"cover": estate.map()}, "inference": FAST | {"agreement": 0.97}}
    result = pipeline.map(estate.job(folder, **settings))
    assert "so it is mapped exactly" in " ".join(result.warnings)
    maps = estate.read(folder / "out/maps.zarr")
    assert (maps.cover == both[0].cover).all()
    assert "cover_model" not in maps


@pytest.mark.slow
def test_a_job_too_small_to_gain_runs_exactly(farm, tmp_path):
    result = pipeline.map(farm.job(tmp_path, sources=farm.sources("s1"), inference={"mode": "fast"}))
    assert "fast" not in result.stages["map"]
    assert not (tmp_path / "out/students").exists()
