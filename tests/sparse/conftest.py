import sys
from types import SimpleNamespace

import pytest


@pytest.fixture
def cupy_sparse(cupy, monkeypatch):
    """cupyx.scipy.sparse without cuSPARSE, but for the descriptor that each matrix asks it for."""
    import cupyx
    import cupyx.scipy.sparse

    stand_in = SimpleNamespace(MatDescriptor=SimpleNamespace(create=lambda: None))
    monkeypatch.setitem(sys.modules, "cupyx.cusparse", stand_in)
    monkeypatch.setitem(vars(cupyx), "cusparse", stand_in)
    return cupyx.scipy.sparse
