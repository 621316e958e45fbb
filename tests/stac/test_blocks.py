"""Reading neighbouring windows block by block, against whole files read by rasterio."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
import rasterio
from rasterio.transform import from_origin

from prestomap.stac.blocks import Shelf
from prestomap.stac.raster import PixelGrid, Squares, pick, read_native, transformer
from prestomap.stac.scene import Asset
from prestomap.stac.settings import Network
from tests.support.servers import serve_folder

LEFT, TOP, SIDE, BLOCK = 500_000, 5_400_000, 700, 128


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    path = tmp_path_factory.mktemp("blocks") / "scene.tif"
    numbers = np.random.default_rng(0).integers(1, 60_000, (SIDE, SIDE), np.uint16)
    transform = from_origin(LEFT, TOP, 10, 10)
    with rasterio.open(
        path, "w", "COG", SIDE, SIDE, 1, 32631, transform, "uint16", blocksize=BLOCK, overviews="none"
    ) as file:
        file.write(numbers, 1)
    return path, numbers


def grid_at(row, column, shape, shelf=None):
    return PixelGrid.from_corner(32631, LEFT + 10 * column, TOP - 10 * row, shape).sharing(shelf)


@pytest.fixture
def decoded(monkeypatch):
    """The (row, column) of a block, each time that one is read."""
    blocks = []
    opened = rasterio.open

    class Watched:
        def __init__(self, *arguments):
            self.dataset = opened(*arguments)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.dataset.close()

        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def read(self, band, window):
            rows, columns = (range(first // BLOCK, (end - 1) // BLOCK + 1) for first, end in window)
            blocks.extend((row, column) for row in rows for column in columns)
            return self.dataset.read(band, window=window)

    monkeypatch.setattr(rasterio, "open", Watched)
    return blocks


@pytest.mark.parametrize("seed", range(8))
def test_windows_that_share_a_shelf_are_right_and_decode_no_block_twice(scene, decoded, seed):
    path, numbers = scene
    rng = np.random.default_rng(seed)
    rows, columns = np.sort([rng.choice(SIDE + 1, 5, replace=False) for _ in range(2)]).tolist()
    with closing(Shelf()) as shelf:
        for top, bottom in pairwise(rows):
            for left, right in pairwise(columns):
                raw, _ = read_native(
                    Asset(href=str(path)), grid_at(top, left, (bottom - top, right - left), shelf), Network()
                )
                np.testing.assert_array_equal(raw.stored, numbers[top:bottom, left:right])
                assert raw.valid.all()
    assert len(decoded) == len(set(decoded)) > 0


@pytest.mark.parametrize("epsg", [32631, 32632])
@pytest.mark.parametrize("seed", range(4))
def test_every_wanted_pixel_is_read_and_blocks_far_from_any_are_not(scene, decoded, epsg, seed):
    path, numbers = scene
    left, top = transformer(32631, epsg).transform(LEFT + 500, TOP - 700)
    grid = PixelGrid.from_corner(epsg, left, top, (550, 550))
    is_wanted = np.zeros(grid.shape, bool)
    is_wanted[*np.random.default_rng(seed).integers(550, size=(2, 3))] = True
    raw, lookup = read_native(Asset(href=str(path)), grid, Network(), Squares.holding(is_wanted))

    x, y = np.broadcast_arrays(*grid.centres(32631))
    expected = numbers[((TOP - y[is_wanted]) // 10).astype(int), ((x[is_wanted] - LEFT) // 10).astype(int)]
    found = pick(np.pad(raw.physical(), 1, constant_values=np.nan), lookup.rows, lookup.columns)
    np.testing.assert_array_equal(found[is_wanted], expected)
    assert 0 < len(decoded) <= 12
    assert (raw.stored[raw.valid] > 0).all()
    assert not raw.valid.all()


def test_a_remote_files_size_is_asked_for_once_and_never_remembered_by_other_work(scene, tmp_path):
    path, numbers = scene
    (tmp_path / "scene.tif").write_bytes(path.read_bytes())
    with serve_folder(tmp_path) as server:
        asset = Asset(href=f"{server.url}/scene.tif")
        with closing(Shelf()) as shelf:
            for row in (0, 200, 400):
                read_native(asset, grid_at(row, 0, (200, 200), shelf), Network())
        assert [request.method for request in server.requests].count("HEAD") == 1
        assert not any("#" in request.path for request in server.requests)

        with rasterio.open(path) as file, rasterio.open(tmp_path / "scene.tif", "w", **file.profile) as mended:
            mended.write(numbers // 2, 1)
        raw, _ = read_native(asset, grid_at(0, 0, (200, 200)), Network())
    np.testing.assert_array_equal(raw.stored, numbers[:200, :200] // 2)
