import pytest
import torch


@pytest.fixture(scope="package", autouse=True)
def _cuda():
    if not torch.cuda.is_available():
        pytest.fail("These tests need a GPU, and a CUDA build of torch")
