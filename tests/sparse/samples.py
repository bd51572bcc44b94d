import numpy as np
import scipy.sparse as sp
from numpy.testing import assert_allclose

ZERO_KEEPING = [
    ("StandardScaler", {"with_mean": False}),
    ("MaxAbsScaler", {"clip": True}),
    ("RobustScaler", {"with_centering": False, "quantile_range": (3.0, 96.5)}),
    ("MADScaler", {"with_centering": False}),
    ("Normalizer", {"norm": "l1"}),
    ("Normalizer", {"norm": "l2"}),
    ("Normalizer", {"norm": "max"}),
    ("LogTransformer", {"base": 2}),
    ("QuantileTransformer", {"n_quantiles": 17}),
]
NOT_IN_SKLEARN = ("MADScaler", "LogTransformer")


def case_id(case):
    return case[0] + case[1].get("norm", "")


def table(name, dtype=np.float64, rows=120, missing=False):
    """Columns from empty to full, and an empty first row but for the full column."""
    random = np.random.default_rng(0)
    X = random.lognormal(size=(rows, 9))
    if name not in ("LogTransformer", "QuantileTransformer"):
        X *= random.choice([-1, 1, 1], X.shape)
    if missing and name != "Normalizer":
        X[random.random(X.shape) < 0.1] = np.nan
    X[random.random(X.shape) >= [0.3, 0, 0.02, 0.1, 0.5, 0.9, 1, 0.7, 0]] = 0
    X[0, X[0] != X[0, 6]] = 0
    return X.astype(dtype)


def messy(X):
    """X as CSR with every entry stored as two halves, explicit zeros, and rows in random order."""
    random = np.random.default_rng(1)
    rows, columns = np.tile(np.nonzero((X != 0) | (random.random(X.shape) < 0.1)), 2)
    order = np.lexsort([random.random(len(rows)), rows])
    rows, columns = rows[order], columns[order]
    indptr = np.searchsorted(rows, np.arange(len(X) + 1))
    return sp.csr_array((X[rows, columns] / 2, columns, indptr), shape=X.shape)


def assert_matches(sparse, dense):
    assert sparse.dtype == dense.dtype
    tolerance = 2e-6 if dense.dtype == np.float32 else 1e-12
    assert_allclose(sparse.toarray(), dense, rtol=tolerance, atol=tolerance)
