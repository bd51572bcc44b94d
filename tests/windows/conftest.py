import pytest


@pytest.fixture
def cuda(watcher, monkeypatch):
    """Every tensor poses as a CUDA tensor, on the emulator."""
    from tests.nn.pretend_cuda import PretendCuda

    return PretendCuda(monkeypatch, watcher)
