"""These tests pass on any number of ranks, and use a GPU if there is one. tests/test_pytorch_ranks.py launches them."""

import pytest


@pytest.fixture
def checkpoint(communicator, tmp_path):
    """A path that is the same on all ranks."""
    return communicator.broadcast(tmp_path / "job.ckpt")


@pytest.fixture(params=["one bucket", "a bucket per parameter"])
def buckets(request, monkeypatch):
    if request.param != "one bucket":
        monkeypatch.setattr("mpisgd.torch.buckets._MIN_BUCKET_BYTES", 1)
        monkeypatch.setattr("mpisgd.torch.buckets._MAX_BUCKET_BYTES", 1)
