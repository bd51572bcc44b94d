"""Inputs at the edges of what the kernels take: of float32's range, of strides, of work space."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuscale as gs
from gpuscale.maps import Quantile
from tests.cuda.parity import Pair, even_levels
from tests.cuda.samples import awkward_for_bins, table


def clusters_beside_a_tie(rows, seed):
    """Nearly every row is in a wanted bin, and the tie alone is more than there is room for."""
    random = np.random.default_rng(seed)
    x = random.integers(1, 600, rows) + random.normal(0, 1e-3, rows)
    x[: rows * 2 // 5] = x[-1]
    return x[:, None]


def test_selection_is_exact_when_the_wanted_bins_do_not_fit(thread_order):
    Pair(clusters_beside_a_tie(30_000, seed=1).astype("f4")).quantiles(even_levels(1000))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_selection_when_the_sample_meets_only_nan(dtype):
    X = np.full((50_000, 8), np.nan, dtype)
    X[1234:1243] = awkward_for_bins(9, dtype)
    pair = Pair(X)
    pair.quantiles(even_levels(100))
    pair.deviations()


@pytest.mark.parametrize("normal", [False, True])
def test_ranks_among_quantiles_at_the_ends_of_the_range(normal):
    pair = Pair(awkward_for_bins(2003, "f4"))
    pair.apply(Quantile(pair.quantiles(even_levels(100)), normal))


@pytest.mark.parametrize("repeated", [np.s_[:1], np.s_[:, :1]], ids=["row", "column"])
@pytest.mark.parametrize("make", [gs.StandardScaler, gs.RobustScaler, gs.Normalizer])
def test_zero_strides_even_in_place(cupy, make, repeated):
    X = table(1500, 5, kinds=["normal"])
    x = cupy.broadcast_to(cupy.asarray(X)[repeated], X.shape)
    expected = make(device="cpu").fit_transform(x.get())
    assert_allclose(make(copy=False).fit_transform(x).get(), expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("features", [3, 20_001])
def test_norms_of_rows_at_the_ends_of_the_range(cupy, features, order):
    sizes = np.array([[1e-44], [1e-39], [1e-20], [1e20], [5e37]])
    X = (np.random.default_rng(0).uniform(1, 2, (5, features)) * sizes).astype("f4")
    expected = X / np.linalg.norm(X.astype("f8"), axis=1, keepdims=True)
    actual = gs.Normalizer().fit_transform(cupy.asarray(X, order=order))
    assert_allclose(actual.get(), expected, rtol=2e-6)


@pytest.mark.parametrize("call", ["transform", "inverse_transform"])
@pytest.mark.parametrize(
    "make", [gs.MinMaxScaler, gs.LogTransformer, gs.PowerTransformer, gs.QuantileTransformer]
)
def test_infinity_is_refused_in_a_column_fitted_on_nan_alone(cupy, make, call):
    X = np.abs(table(1000, 2, kinds=["normal", "all NaN"]))
    scaler = make().fit(X)
    X[:, 0], X[9, 1] = 0.5, np.inf
    with pytest.raises(ValueError, match="infinity in column 1"):
        getattr(scaler, call)(cupy.asarray(X))
