"""Bytes and requests, on scenes whose blocks have the real size."""

import pytest

from prestomap.pipeline.benchmarks.speed.traffic import traffic_ratios


@pytest.mark.slow
def test_each_block_of_a_scene_is_fetched_once_for_four_sheets_or_without_a_cube_for_one(tmp_path):
    figures = traffic_ratios(tmp_path, 4096)
    for sensor in ("s2", "s1"):
        assert 1 <= figures[f"{sensor} with a cube"]["ratio"] <= 1.5
        assert 1 <= figures[f"{sensor} with none"]["ratio"] <= 2
    assert figures["s2 with a cube"]["requests"] <= 150
