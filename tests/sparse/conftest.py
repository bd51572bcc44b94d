import sys
from types import SimpleNamespace

import pytest

from tests import gpu


@pytest.fixture
def cupy_sparse(cupy, monkeypatch):
    """cupyx.scipy.sparse. The emulator has no cuSPARSE, from which a matrix wants a descriptor."""
    import cupyx
    import cupyx.scipy.sparse

    if not gpu.REAL:
        stand_in = SimpleNamespace(MatDescriptor=SimpleNamespace(create=lambda: None))
        monkeypatch.setitem(sys.modules, "cupyx.cusparse", stand_in)
        monkeypatch.setitem(vars(cupyx), "cusparse", stand_in)
    return cupyx.scipy.sparse
