"""What every test on a GPU starts with."""

import pytest

from tilewise import _native


def needs(path):
    """Skip, with the reason, where this CUDA path cannot run. Otherwise seed torch."""
    if obstacle := _native.obstacles()[path]:
        pytest.skip(f"{path}: {obstacle}")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")
    torch.manual_seed(0)


def ints(values):
    import torch

    return torch.tensor(values, dtype=torch.int32, device="cuda")
