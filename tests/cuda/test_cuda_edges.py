"""Inputs at the edges of what the kernels take: of float32's range, of strides, of work space."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuscale as gs
from gpuscale.maps import Quantile
from tests.cuda.parity import Pair, even_levels
from tests.cuda.samples import awkward_for_bins, table
from tests.cuda.test_cuda_costs import launched, memory_taken, reads


def on_both(cupy, make, X, **arguments):
    return make(device="cpu").fit(X, **arguments), make().fit(cupy.asarray(X), **arguments)


def clusters_beside_a_tie(rows, seed):
    """Nearly every row is in a wanted bin, and the tie alone is more than there is room for."""
    random = np.random.default_rng(seed)
    x = random.integers(1, 600, rows) + random.normal(0, 1e-3, rows)
    x[: rows * 2 // 5] = x[-1]
    return x[:, None]


def test_selection_is_exact_when_the_wanted_bins_do_not_fit(thread_order, tune):
    tune(WORK_BYTES=0)
    Pair(clusters_beside_a_tie(30_000, seed=1).astype("f4")).quantiles(even_levels(1000))


@pytest.mark.parametrize("hard", [[0], [5], [0, 2, 5]], ids=str)
def test_any_group_of_columns_may_need_further_rounds(emulator, tune, hard):
    tune(WORK_BYTES=0, FULLEST_BIN=2)
    X = table(6000, 6, kinds=["ties"])
    X[:, hard] = clusters_beside_a_tie(6000, seed=1)
    Pair(X).quantiles(even_levels(200))
    counts = launched(emulator)
    assert counts["sort_sample"] >= 6
    assert counts["narrow_bins"] >= len(hard)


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


def test_a_tie_too_large_to_gather_does_not_hold_up_other_bins(cupy, emulator, tune):
    tune(WORK_BYTES=0)
    gs.QuantileTransformer().fit(cupy.asarray(clusters_beside_a_tie(30_000, seed=1), "f4"))
    assert 2 < reads(launched(emulator)) <= 10


def test_short_columns_take_little_work_space(cupy):
    x = cupy.asarray(np.random.default_rng(0).random((17, 40_000)))
    scaler = gs.QuantileTransformer(n_quantiles=17)
    assert memory_taken(cupy, scaler.fit, x) - scaler.quantiles_.nbytes <= 64e6 + x.nbytes / 2


def test_lambda_where_float32_reciprocals_are_subnormal(cupy):
    X = (np.random.default_rng(0).lognormal(0, 0.2, (200_000, 1)) * 3.6e37).astype("f4")
    cpu, cuda = on_both(cupy, gs.PowerTransformer, X)
    assert_allclose(cuda.lambdas_, cpu.lambdas_, rtol=0, atol=2e-5)


def test_order_is_kept_where_a_power_curve_flattens(cupy):
    x = cupy.asarray(np.geomspace(1e3, 1e30, 5000)[:, None])
    z = gs.PowerTransformer("box-cox", lambdas=[-2.0], standardize=False).fit_transform(x).get()
    assert_array_equal(z, np.sort(z, axis=0))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("size", "weight"), [(1e10, 1e300), (1e-20, 1e-300)])
def test_the_unit_of_the_weights_does_not_matter(cupy, size, weight, dtype):
    X = (table(1000, 2, kinds=["normal"]) * size).astype(dtype)
    cpu, cuda = on_both(cupy, gs.StandardScaler, X, sample_weight=np.full(1000, weight))
    assert_allclose(cuda.scale_, cpu.scale_, rtol=1e-12)


@pytest.mark.parametrize("weightless", [5.0, -1e300])
def test_a_weightless_row_does_not_hide_a_tiny_column(cupy, weightless):
    x = cupy.asarray([[1e-200], [3e-200], [weightless]])
    scaler = gs.StandardScaler().fit(x, sample_weight=[1, 1, 0])
    assert_allclose([scaler.mean_, scaler.scale_], [[2e-200], [1e-200]], rtol=1e-14)


def test_a_power_inverse_returns_values_far_above_the_rest(cupy):
    random = np.random.default_rng(0)
    X = np.where(random.random((500, 1)) < 0.9, 1e-306, 1e305) * random.uniform(1, 2, (500, 1))
    scaler = gs.PowerTransformer("box-cox").fit(X)
    assert_allclose(scaler.inverse_transform(cupy.asarray(scaler.transform(X))).get(), X, rtol=1e-8)


def test_small_values_beside_a_large_one_count_in_a_long_row(cupy):
    X = np.full((4, 100_000), 7e-9, "f4", order="F")
    X[:, 0] = 1
    actual = gs.Normalizer("l1").fit_transform(cupy.asarray(X, order="F"))
    assert_allclose(actual.get(), X / X.sum(axis=1, dtype="f8", keepdims=True), rtol=2e-6)


def test_ranks_just_below_a_quantile_stay_below_its_rank(cupy):
    X = np.random.default_rng(0).random((2, 200), "f4") * np.float32([[-100], [1e-3]])
    scaler = gs.QuantileTransformer(n_quantiles=2).fit(X)
    assert scaler.transform(cupy.asarray(np.nextafter(X, -np.inf))).get().max() <= 1


def test_strides_that_split_a_value_are_refused(cupy):
    records = cupy.asarray(np.arange(150, dtype="i4"))
    x = cupy.ndarray((50, 1), "f8", records.data, strides=(12, 8))
    with pytest.raises(ValueError, match="strides"):
        gs.MinMaxScaler().fit(x)
