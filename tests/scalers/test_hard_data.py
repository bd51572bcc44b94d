"""Data on which the textbook arithmetic goes wrong, held to exact answers."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import gpuscale as gs
from tests.scalers.oracles import AFFINE, INCREMENTAL, assert_close, column, truth, unit_rows

nan = np.nan
GAPS = np.array([1, 2, 4, 7, 11, 19])

HARD = {
    "float16 whose sum overflows": column([100, 300, 900, 2700] * 50, np.float16),
    "float32 latitudes": column(52.37 + GAPS * 1e-4, np.float32),
    "float32 small": column(GAPS * 5e-8, np.float32),
    "float32 whose squares overflow": column(GAPS * 3e24, np.float32),
    "float32 whose range overflows": column([-3e38, 2e38, 3e38, 3.2e38], np.float32),
    "small spread on a large offset": column(3e9 + np.array([1, 2, 4, 7, 11, 23])),
    "microsecond timestamps": column(1.7e15 + np.arange(2000) % 1000),
    "tiny": column(GAPS * 1e-20),
    "tinier than a square can be": column(GAPS * 1e-200),
    "float64 whose squares overflow": column(GAPS * 1e200),
    "float64 whose range overflows": column([-1.5e308, -2e307, 40, 1.2e308]),
    "float64 whose quartiles overflow": column([-1.7e308, -1.6e308, 0, 1.5e308, 1.7e308]),
    "sorted with long ties": column(np.repeat([-4, 2, 3, 10, 50], [400, 1100, 2, 900, 600])),
    "no spread in the middle": column([-2, 4, 4, 4, 4, 4, 4, 31]),
    "constant but inexact": np.tile([0.1, 73.37, -1234.567], (301, 1)),
    "missing here and there": np.array(
        [[nan, 3, nan], [2, nan, nan], [-5, 10, nan], [11, 4, nan], [6, 30, nan]]
    ),
}


@pytest.mark.parametrize("case", HARD)
@pytest.mark.parametrize("kind", AFFINE)
def test_affine_scalers_are_exact_and_invert(kind, case, device):
    X, scaler = HARD[case], kind(device=device)
    Z = scaler.fit_transform(X)
    assert (Z.dtype, scaler.backend_) == (X.dtype, device)
    assert_close(Z, truth(kind, X))
    size = float(np.nanmax(abs(X)))
    error = abs(scaler.inverse_transform(Z) / np.float64(size) - X / np.float64(size))
    assert np.nanmax(error) <= 4 * np.finfo(X.dtype).eps


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.int64, np.uint64])
def test_integers_at_the_ends_of_their_type_do_not_wrap(dtype):
    limits = np.iinfo(dtype)
    X = column([limits.min, 3, 40, limits.max - 1, limits.max], dtype)
    for kind in AFFINE:
        Z = kind().fit_transform(X)
        assert Z.dtype == np.float64
        assert_close(Z, truth(kind, X))


def test_int8_and_int64_are_read_as_they_are(device):
    for dtype in np.int8, np.int64:
        X = column([np.iinfo(dtype).min, 3, 40, np.iinfo(dtype).max], dtype)
        assert_close(gs.MinMaxScaler(device=device).fit_transform(X), truth(gs.MinMaxScaler, X))


@pytest.mark.parametrize("values", [2**60 + GAPS, 2**60 + 100 * GAPS, -(2**53) - GAPS])
def test_integers_that_float64_would_merge_are_refused(values, device):
    with pytest.raises(ValueError, match="cannot tell apart in column 1.*Subtract"):
        gs.MinMaxScaler(device=device).fit(np.column_stack([GAPS, values]))


@pytest.mark.parametrize(
    "container",
    [
        list,
        lambda rows: np.array(rows, object),
        lambda rows: np.ma.masked_equal(np.array(rows, object), None),
        lambda rows: pd.DataFrame(rows, dtype=object),
        lambda rows: pd.DataFrame([[x and Decimal(x) for x in row] for row in rows]),
    ],
    ids=["list", "objects", "masked", "frame", "decimals"],
)
@pytest.mark.parametrize("start", [2**60, -(2**70)])
def test_python_integers_are_not_merged_either(container, start):
    rows = [[0.5, start + 1], [1.5, None], [2.5, start + 2]]
    for some in rows, rows[::2], rows[1:] + rows[:1]:
        with pytest.raises(ValueError, match="cannot tell apart in column 1"):
            gs.MinMaxScaler().fit(container(some))
    with pytest.raises(ValueError, match="cannot tell apart in column 1"):
        gs.MinMaxScaler().fit_batches([container([row]) for row in rows])
    fine = [[start + 1, start + 1], [start + 1, 2 * start + 1]]
    assert_close(abs(gs.scale(container(fine))), [[0, 1], [0, 1]])


@pytest.mark.parametrize(
    "values",
    [1_700_000_000_123_456_789 + GAPS * 3_600_000_000_007, [2**60 + 1] * 3, 2**60 + 256 * GAPS],
    ids=["nanoseconds over hours", "constant", "exact in float64"],
)
def test_other_huge_integers_are_scaled(values):
    X = column(values, np.int64)
    assert_close(gs.StandardScaler().fit_transform(X), truth(gs.StandardScaler, X), 1e-10)


def test_partial_fit_judges_huge_integers_by_all_the_rows_so_far(device):
    X = column(1_700_000_000_123_456_789 + np.array([0, 3_600_000_000_007, 1, 2]), np.int64)
    scaler = gs.MinMaxScaler(device=device).partial_fit(X[:2]).partial_fit(X[2:])
    assert_close(scaler.transform(X), truth(gs.MinMaxScaler, X), 1e-10)
    with pytest.raises(ValueError, match="cannot tell apart"):
        scaler.fit(X[2:3]).partial_fit(X[3:])


def test_long_float32_columns_do_not_drift(device):
    cycle = column(700.1 + np.arange(11), np.float32)
    scaler = gs.StandardScaler(device=device).fit(np.tile(cycle, (20_000, 2)))
    assert_close(scaler.mean_, [cycle.astype(float).mean()] * 2, 2e-7)
    assert_close(scaler.scale_, [cycle.astype(float).std()] * 2, 2e-7)


@pytest.mark.parametrize(
    "kind", [gs.StandardScaler, gs.MinMaxScaler, gs.RobustScaler, gs.MADScaler]
)
@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_rounding_noise_counts_as_constant(kind, unit, device):
    noise = column([0.7 * unit, np.nextafter(0.7 * unit, np.inf)] * 10)
    assert kind(device=device).fit(noise).scale_ == 1


def test_inverse_takes_integers(device):
    scaler = gs.StandardScaler(device=device).fit(column([8, 13]))
    assert_close(scaler.inverse_transform(column([-1, 0, 2], np.int64)), [8, 10.5, 15.5])


@pytest.mark.parametrize("kind", INCREMENTAL)
@pytest.mark.parametrize(
    "batches",
    [
        np.split(column(5e6 + np.arange(90) * 0.37), np.cumsum([1, 2, 12] * 5)),
        np.split(column(GAPS * 1e200), 3),
        [column([1, 2, 5]), column([nan, nan]), column([3, 9])],
        [column([nan, nan]), column([1, 2, 5]), column([3, 9])],
    ],
    ids=["moving mean", "huge", "empty column later", "empty column first"],
)
def test_partial_fits_equal_the_whole(kind, batches, device):
    scaler, X = kind(device=device), np.vstack(batches)
    for batch in batches:
        scaler.partial_fit(batch)
    assert_close(scaler.transform(X), truth(kind, X))


@pytest.mark.parametrize("kind", AFFINE)
def test_a_second_fit_forgets_the_first(kind, device):
    scaler = kind(device=device)
    scaler.fit_transform(np.array([[-500.0, 1], [900, 2]]))
    assert_close(scaler.fit_transform(column(GAPS)), truth(kind, column(GAPS)))


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_weights_count_rows(unit, device):
    X, weights = column(1.7e9 + np.array([100, 400, nan, 900, 1e12])), np.array([3, 1, 5, 2, 0])
    scaler = gs.StandardScaler(device=device).fit(X, sample_weight=weights * unit)
    assert_close(scaler.transform(X), truth(gs.StandardScaler, X, X.repeat(weights, axis=0)))
    assert scaler.n_samples_seen_ == pytest.approx(6 * unit)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("limits", [(0, 1), (-1, 1), (0.1, 0.7), (-3.3, 255)])
def test_minmax_keeps_training_data_inside_the_range(dtype, limits, device):
    X = (column([0.3, 1.1, 4.7]) + 0.37 * np.arange(60)).astype(dtype)
    Z = gs.MinMaxScaler(limits, device=device).fit_transform(X)
    assert dtype(limits[0]) <= Z.min()
    assert Z.max() <= dtype(limits[1])
    assert_close(Z[[0, 2]], np.repeat(limits, 60))


def test_minmax_reaches_a_wide_float16_range(device):
    Z = gs.MinMaxScaler((-40000, 40000), device=device).fit_transform(column([2, 3, 5, 6], "f2"))
    assert_close(Z, [-40000, -20000, 20000, 40000])


def test_minmax_puts_a_constant_at_the_bottom(device):
    Z = gs.MinMaxScaler((2, 5), device=device).fit_transform(column([7, nan, 7]))
    assert_close(Z, [2, nan, 2])


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
@pytest.mark.parametrize(
    ("dtype", "size"), [("f8", 1), ("f4", 1e20), ("f4", 5e-8), ("f8", 1e200), ("f8", 1e-200)]
)
def test_rows_of_any_size_get_unit_norm(norm, dtype, size, device):
    X = (np.array([[-2, -8, -5], [0, 0, 0], [3, -12, 4]]) * float(size)).astype(dtype)
    assert_close(gs.Normalizer(norm, device=device).fit_transform(X), unit_rows(X, norm))


def test_tied_values_get_their_middle_rank(device):
    Z = gs.QuantileTransformer(n_quantiles=6, device=device).fit_transform([0, 1, 1, 1, 2, 3.0])
    assert_close(Z, [0, 0.4, 0.4, 0.4, 0.8, 1])


@pytest.mark.parametrize(("dtype", "unit"), [("f8", 1), ("f4", 1), ("f8", 1e10), ("f8", 1e-10)])
def test_tied_ends_get_the_same_score_in_any_unit(dtype, unit, device):
    scaler = gs.QuantileTransformer(n_quantiles=6, output_distribution="normal", device=device)
    Z = scaler.fit_transform(column([5, 5, 7, 9, 9, 9], dtype) * unit)
    assert_close(Z, [-5.1993375826] * 2 + [-0.2533471031] + [5.1993375826] * 3, 1e-5)


def test_ties_keep_their_rank_in_a_narrower_dtype(device):
    X = column(np.repeat([0.1, 0.7, 1.3, 2.9, 6.1], [310, 470, 50, 900, 280]))
    scaler = gs.QuantileTransformer(output_distribution="normal", device=device).fit(X)
    assert_close(scaler.transform(X.astype(np.float32)), scaler.transform(X), 1e-5)


def test_a_subsample_of_sorted_rows_is_unbiased_and_seeded(device):
    X = column(np.arange(30_000) ** 2)
    first, again, other = (
        gs.QuantileTransformer(n_quantiles=20, subsample=5000, random_state=seed, device=device)
        for seed in (3, 3, 4)
    )
    assert_close(first.fit_transform(X), np.linspace(0, 1, len(X)), 0.03)
    assert (first.quantiles_ == again.fit(X).quantiles_).all()
    assert (first.quantiles_ != other.fit(X).quantiles_).any()


@pytest.mark.parametrize(("step", "tolerance"), [(400, 1e-12), (10, 0.06)])
def test_missing_rows_do_not_use_up_a_subsample(step, tolerance, device):
    X = np.full((20_000, 2), nan)
    X[::step, 0] = np.arange(len(X) // step)
    scaler = gs.QuantileTransformer(n_quantiles=50, subsample=1000, random_state=0, device=device)
    Z = scaler.fit(X).transform(X[::step])
    assert_close(Z[:, 0], np.linspace(0, 1, len(Z)), tolerance)
    assert np.isnan(Z[:, 1]).all()
