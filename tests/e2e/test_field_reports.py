"""Faults that others have met in whole jobs. Reports 5, 6 and 10 are also in `test_providers`."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr

from prestomap import pipeline
from prestomap.models.presto.embedder import Embedder
from prestomap.models.presto.tokens import Inputs
from prestomap.models.presto.weights import Weights
from prestomap.models.series import CHANNELS, Series
from prestomap.pipeline.cube.contents import Contents, TileSource
from prestomap.pipeline.cube.recipes import Dealer
from prestomap.pipeline.cube.series import CubeReader
from prestomap.pipeline.grid import ClippedTile, Tile, Zone
from prestomap.pipeline.storage.output import Output
from prestomap.stac.access import locate
from prestomap.stac.item import asset_at
from prestomap.stac.months import Month
from prestomap.stac.raster import PixelGrid, transformer
from prestomap.stac.settings import Network
from tests.support import scenes
from tests.support.golden import golden_series
from tests.support.jobs import read, write_job
from tests.support.provider import SECRET, provider
from tests.support.servers import Reply, file_reply, serve

NO_SOURCES = dict.fromkeys(["s2", "s1", "weather", "dem"])
JUNE = {"start": "2020-06", "months": 1}


def test_5_a_dead_token_in_an_href_is_replaced(farm, tmp_path):
    asset = asset_at("https://farm.blob.core.windows.net/c/a.tif?st=2020-01-01&se=2020-01-02&sp=rl")
    with provider(farm, tmp_path) as fake:
        url = locate(asset, Network(**fake.network)).url
    assert SECRET in url
    assert "2020" not in url + asset.model_dump_json()


def test_9_the_antimeridian_has_no_gap_and_no_world_wide_grid(tmp_path, ray_cluster):
    items = [
        scenes.item(
            f"dem{west}",
            {
                "data": scenes.write_raster(
                    tmp_path / f"{west}.tif", np.full((200, 100), 42, "float32"), 4326, west, -16, 0.01
                )
            },
            outline=shapely.box(west, -18, west + 1, -16),
        )
        for west in (179, -180)
    ]
    sources = NO_SOURCES | {"dem": {"catalog": scenes.write_catalog(tmp_path, items)}}
    job = {"region": {"bbox": [179.99, -17.01, -179.99, -16.99]}, "period": JUNE, "sources": sources, "output": "out"}
    pipeline.run(write_job(tmp_path, job | {"grid": {"tile": 128}}))
    heights = [read(tmp_path / "out/cube.zarr", f"{zone}/0").elevation for zone in ("utm60s", "utm01s")]
    assert all(each.sizes["x"] <= 256 and each.min() == each.max() == 42 for each in heights)
    # 0.02 degrees at 17 south are 2,130 by 2,213 m, and UTM's scale at a zone's edge is 1.0009.
    assert sum(int(each.count()) for each in heights) == pytest.approx(213.0 * 221.3 * 1.0009**2, rel=0.002)


def test_12_a_cloudy_pixel_shares_a_batch_with_a_complete_one():
    series, embed = golden_series(12)[0][:2], Embedder(Weights.untrained(), "float32")
    series.values[:] = np.nan_to_num(series.values, nan=0.2)
    series.values[1, 3:6, 2:12] = np.nan
    together = embed(series)
    assert np.isfinite(together).all()
    np.testing.assert_allclose(together, np.vstack([embed(series[:1]), embed(series[1:])]), atol=1e-5)
    assert Inputs.of(series).values[1, :, -1].isnan().nonzero().flatten().tolist() == [3, 4, 5]
    series.values[1, 3:6, 2] = 0.9  # B02, whose token stays masked for want of B03 and B04.
    np.testing.assert_allclose(embed(series), together, atol=1e-5)


def scene_job(folder, numbers, catalog=None, **changes):
    """A job on one scene of these numbers, whose region is just its pixels."""
    grid = scenes.pixel_grid(*numbers.shape)
    outline = shapely.box(grid.x[0] - 5, grid.y[-1] - 5, grid.x[-1] + 5, grid.y[0] + 5)
    (folder / "region.json").write_text(
        shapely.to_geojson(shapely.transform(outline, transformer(32631, 4326).transform, interleaved=False))
    )
    Weights.untrained().save(folder / "w.safetensors")
    catalog = catalog or scenes.write_catalog(folder, [scenes.optical_item(folder, "a", numbers)])
    job = {"region": {"file": "region.json"}, "period": JUNE, "sources": NO_SOURCES | {"s2": {"catalog": catalog}}}
    return write_job(
        folder, job | {"model": {"weights": "w.safetensors"}, "output": "out", "grid": {"tile": 32}} | changes
    )


def test_13_each_pixel_gets_the_location_of_its_own_centre():
    tile = Tile(Zone(32631), 6250, 69_999, 8)
    contents = Contents(Dealer(None, (), (Month(2020, 6),), {}, {}), {})
    reader = CubeReader(Output(""), contents, {}, (), {}, Network())
    series = reader.read(TileSource(ClippedTile(tile, None), []), *tile.pixels(np.ones((3, 5), bool))).series()
    lon, lat = scenes.lonlat(scenes.pixel_grid(3, 5))
    np.testing.assert_allclose(series.latlon, np.column_stack([lat.flat, lon.flat]), atol=1e-7, rtol=0)


def test_13_14_15_each_pixel_lands_in_its_own_cell_and_class_0_and_the_crs_survive(tmp_path, ray_cluster):
    numbers, grid = 500 * np.arange(1, 16).reshape(3, 5), scenes.pixel_grid(3, 5)
    lon, lat = scenes.lonlat(grid)
    pd.DataFrame({"lon": lon.flat, "lat": lat.flat, "bright": (numbers > 2500).astype(int).flat}).to_csv(
        tmp_path / "p.csv"
    )
    maps = {"bright": {"task": "classification", "labels": "p.csv", "column": "bright"}}
    pipeline.run(scene_job(tmp_path, numbers, maps=maps, embeddings=True, inference={"precision": "float32"}))

    values = np.full((15, 1, len(CHANNELS)), np.nan, np.float32)
    values[:, 0, 2:12] = numbers.reshape(15, 1) / 1e4
    own = Series(values, np.full((15, 1), 9), np.full((15, 1), 5), np.column_stack([lat.flat, lon.flat]))
    store = xr.open_zarr(tmp_path / "out/maps.zarr", group="utm31n/0")
    found = store.sel(x=grid.x, y=grid.y)
    embedding = (found.embedding * found.embedding_scale).values.reshape(128, 15).T
    assert (
        0.51 * found.embedding_scale.values.ravel() >= abs(embedding - Embedder(Weights.untrained(), "float32")(own)).T
    ).all()

    assert (found.bright[0, 0], found.bright[2, 4], store.bright.count()) == (0, 1, 15)
    assert store.bright.encoding["shards"] == (32, 32)
    assert store.bright.rio.crs.to_epsg() == 32631
    assert store.bright.rio.transform()[:6] == (10, 0, 499_840, 0, -10, 5_600_000)


def test_16_a_read_that_fails_once_and_ragged_edge_tiles_give_the_clean_result(tmp_path, ray_cluster):
    numbers, asked = np.random.default_rng(0).integers(1, 9000, (45, 70)), Counter()

    def respond(request):
        asked[request.path] += 1
        return Reply(status=404) if asked[request.path] == 1 else file_reply(tmp_path / request.path[1:], request)

    with serve(respond) as server:
        item = scenes.optical_item(tmp_path, "a", numbers)
        item["assets"] = {
            key: {"href": f"{server.url}/{asset['href'].rpartition('/')[2]}"} for key, asset in item["assets"].items()
        }
        pipeline.run(scene_job(tmp_path, numbers, scenes.write_catalog(tmp_path, [item]), network={"backoff": 0}))
    grid = PixelGrid.from_corner(32631, scenes.LEFT, scenes.TOP, (45, 70))
    np.testing.assert_allclose(
        read(tmp_path / "out/cube.zarr").B04[0].sel(x=grid.x, y=grid.y), numbers / 1e4, atol=1e-6
    )
