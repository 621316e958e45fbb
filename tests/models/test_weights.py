import hashlib
import pickle

import numpy as np
import pytest
import torch

from prestomap.models.downloads import Download
from prestomap.models.errors import ModelError
from prestomap.models.presto.weights import Weights
from tests.support.servers import closed_port, serve_folder


def test_saved_weights_come_back_the_same(tmp_path):
    weights = Weights.untrained(3)
    weights.save(tmp_path / "w.safetensors")
    assert Weights.load(tmp_path / "w.safetensors").fingerprint() == weights.fingerprint()
    assert weights.fingerprint() != Weights.untrained(4).fingerprint()


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_a_truncated_file_is_called_damaged(tmp_path, name):
    weights = Weights.untrained()
    weights.save(tmp_path / "w.safetensors")
    torch.save(weights.encoder().state_dict(), tmp_path / "w.pt")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:5000])
    with pytest.raises(ModelError, match=f"{name} is (corrupt|damaged)"):
        Weights.load(tmp_path / name)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "w.pt").write_bytes(pickle.dumps(Trap(), protocol=2))
    with pytest.raises(ModelError, match="not a plain state dict"):
        Weights.load(tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


def test_another_model_is_refused(tmp_path):
    torch.save({"fc.weight": torch.zeros(3, 3)}, tmp_path / "w.pt")
    with pytest.raises(ModelError, match="not a Presto encoder"):
        Weights.load(tmp_path / "w.pt")


def test_weights_that_are_not_finite_are_refused(tmp_path):
    weights = Weights.untrained()
    weights.arrays["norm.bias"][0] = np.nan
    weights.save(tmp_path / "w.safetensors")
    with pytest.raises(ModelError, match=r"norm\.bias"):
        Weights.load(tmp_path / "w.safetensors")


class TestDownload:
    digest = hashlib.sha256(b"weights").hexdigest()

    @pytest.fixture(autouse=True)
    def _private_cache(self, tmp_path, monkeypatch):
        monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path / "cache")
        monkeypatch.delenv("PRESTOMAP_DATA", raising=False)

    def test_it_is_fetched_only_once(self, tmp_path):
        (tmp_path / "w").write_bytes(b"weights")
        with serve_folder(tmp_path) as server:
            download = Download("a/w", f"{server.url}/w", self.digest)
            assert download.fetch().read_bytes() == download.fetch().read_bytes() == b"weights"
        assert len(server.requests) == 1

    def test_a_wrong_checksum_keeps_nothing(self, tmp_path):
        (tmp_path / "w").write_bytes(b"tampered")
        with serve_folder(tmp_path) as server, pytest.raises(ModelError, match="checksum"):
            Download("a/w", f"{server.url}/w", self.digest).fetch()
        assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]

    def test_an_unreachable_host_names_the_way_round(self):
        with pytest.raises(ModelError, match="PRESTOMAP_DATA=FOLDER"):
            Download("a/w", f"http://127.0.0.1:{closed_port()}/w", self.digest).fetch()

    def test_a_corrupt_local_copy_is_named(self, tmp_path, monkeypatch):
        (tmp_path / "w").write_bytes(b"tampered")
        monkeypatch.setenv("PRESTOMAP_DATA", str(tmp_path))
        with pytest.raises(ModelError, match="is corrupt"):
            Download("w", f"http://127.0.0.1:{closed_port()}/w", self.digest).fetch()
