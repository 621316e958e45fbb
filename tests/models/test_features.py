import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from prestomap.models import series
from prestomap.models.heads.features import bridge_gaps
from prestomap.stac import bands


def test_the_model_and_the_sources_name_the_same_bands():
    assert series.CHANNELS == bands.RADAR + bands.OPTICAL + bands.WEATHER + bands.TERRAIN


@given(st.integers(0, 999), st.integers(1, 24), st.floats(0, 1))
def test_gaps_are_bridged_as_numpy_interpolates(seed, steps, share):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((3, steps, 2)) < share, np.nan, rng.random((3, steps, 2))).astype(np.float32)

    def interpolate(row):
        known = np.isfinite(row).nonzero()[0]
        return np.interp(np.arange(steps), known, row[known]) if len(known) else row.astype(float)

    expected = np.apply_along_axis(interpolate, 1, values)
    bridge_gaps(values.transpose(1, 0, 2))
    np.testing.assert_allclose(values, expected, atol=1e-6)
