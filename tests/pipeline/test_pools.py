"""Each worker's share of the pre-training samples, on synthetic sites whose rows are numbered by their latitude."""

from collections import Counter

import numpy as np
import pytest

from prestomap.models.series import CHANNELS, Series
from prestomap.pipeline.runtime.train import WorkerContext
from prestomap.pipeline.storage.output import Output
from prestomap.pipeline.training import shards
from prestomap.pipeline.training.pools import PoolKey, Pools
from tests.support import storage


def write_sites(folder, sizes):
    files = []
    for site, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        steps = np.zeros((size, 1), int)
        places = np.column_stack([np.arange(end - size, end) / 2048, np.zeros(size)])
        series = Series(np.zeros((size, 1, len(CHANNELS)), np.float32), steps, steps, places)
        folder.write(f"{site}.parquet", shards.to_parquet(series))
        files.append((f"{site}.parquet", size))
    return files


def numbers(rows):
    return np.rint(rows["latitude"] * 2048).astype(int)


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    folder = Output(str(tmp_path_factory.mktemp("sites")))
    return Pools(folder, 1, write_sites(folder, np.random.default_rng(0).integers(500, 640, 250).tolist()))


def keys_of(pools, epoch):
    return [PoolKey(epoch, number) for number in range(len(pools.sizes(epoch)))]


def test_an_epoch_has_every_sample_once_and_the_next_has_another_order(pools):
    first, second = (
        np.concatenate([numbers(share.rows) for share in pools.stream(keys_of(pools, epoch), WorkerContext())])
        for epoch in (0, 1)
    )
    assert len(keys_of(pools, 0)) > 1
    assert sorted(first) == sorted(second) == list(range(sum(rows for _, rows in pools.shards)))
    assert (first != second).mean() > 0.99


@pytest.mark.parametrize("workers", [2, 7, 8])
def test_the_workers_shares_are_even_and_make_up_the_batches_of_one_worker(pools, workers):
    key = PoolKey(3, 1)
    shares = [pools.load(key, WorkerContext(rank, workers)) for rank in range(workers)]
    assert max(len(share.rows) for share in shares) < 1.2 * shares[0].size / workers
    for whole, *parts in zip(pools.load(key).split(13), *(share.split(13) for share in shares), strict=True):
        joined = np.full(whole.size, -1)
        for part in parts:
            joined[part.places] = numbers(part.rows)
        assert joined.tolist() == numbers(whole.rows).tolist()
        assert sum(len(part.rows) for part in parts) == whole.size


def test_each_file_is_fetched_once_for_all_workers_and_epochs():
    with storage.moto() as bucket, bucket.in_environment():
        folder = Output(bucket.url)
        files = write_sites(folder, [700] * 5)
        with bucket.requests() as requests:
            seen = Counter()
            for rank in range(6):  # The last has no file.
                pools = Pools(folder, 1, files)
                for share in pools.stream([PoolKey(epoch, 0) for epoch in range(3)], WorkerContext(rank, 6)):
                    seen.update(numbers(share.rows).tolist())
    assert sorted(requests) == [("GET", name) for name, _ in files]
    assert seen == dict.fromkeys(range(3500), 3)
