"""Rounding noise is not spread, and spread that is merely small is not noise."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gpuscale as gs
from tests.scalers.oracles import assert_close, column, truth

SPREADING = [gs.StandardScaler, gs.MinMaxScaler, gs.RobustScaler, gs.MADScaler]
ROBUST = [gs.RobustScaler, gs.MADScaler]
STEPS = np.array([1.0, 2, 4, 7, 11, 19, 35, 90])


def noisy(value, dtype, rows=60):
    """A constant, but for one rounding either way."""
    exact = np.full((rows, 1), value, dtype)
    steps = np.resize([0, 1, -1], (rows, 1))
    return (exact.view(f"i{exact.itemsize}") + steps).astype(f"i{exact.itemsize}").view(dtype)


def assert_unscaled(scaler):
    """A new value 0.01 away from a constant 0.39 is 0.01 away in the output."""
    assert_close(scaler.transform(column([0.4])), [0.01], 0.003)


@pytest.mark.parametrize("kind", [*SPREADING, gs.PowerTransformer])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_last_bit_of_any_dtype_is_no_spread(kind, dtype, device):
    assert_unscaled(kind(device=device).fit(noisy(0.39, dtype)))


@pytest.mark.parametrize("kind", [*SPREADING, gs.PowerTransformer])
def test_noise_in_batches_and_on_dask(kind):
    X = noisy(0.39, np.float32)
    assert_unscaled(kind().fit_batches([X[:20], X[20:].astype(np.float64)]))
    assert_unscaled(kind().fit(pytest.importorskip("dask.array").from_array(X, 25)))


@pytest.mark.parametrize("kind", [gs.StandardScaler, gs.MinMaxScaler])
def test_partial_fit_remembers_the_coarsest_dtype(kind, tmp_path):
    kind().partial_fit(noisy(0.39, np.float32)).save(tmp_path / "scaler.json")
    scaler = gs.load(tmp_path / "scaler.json").partial_fit(column([0.39]))
    assert_unscaled(scaler)
    assert scaler.partial_fit(column([0.5] * 200)).scale_ != 1


@pytest.mark.parametrize("kind", SPREADING)
@pytest.mark.parametrize("batched", [False, True])
def test_each_column_of_a_frame_is_judged_by_its_own_dtype(kind, batched):
    rate = noisy(0.39, np.float32).ravel()
    frame = pd.DataFrame({"noise": rate, "real": rate.astype(np.float64), "count": range(60)})
    scaler = kind().fit_batches([frame[:9], frame[9:]]) if batched else kind().fit(frame)
    assert (scaler.scale_ == 1).tolist() == [True, False, False]


def test_sparse_noise():
    X = scipy.sparse.csr_array(noisy(0.39, np.float32))
    assert gs.StandardScaler(with_mean=False).fit(X).scale_ == 1
    assert gs.RobustScaler(with_centering=False).fit(X).scale_ == 1


@pytest.mark.parametrize("kind", ROBUST)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("sign", [1, -1])
def test_residue_around_zero_is_no_spread(kind, dtype, sign, device):
    a, b, c = np.random.default_rng(2).uniform(0, 1, (3, 300, 1)).round(2).astype(dtype)
    balance = (a + b + c) - a - b - c
    assert np.ptp(np.percentile(balance, [25, 75])) > 0
    balance[::10] += sign * 20 * a[::10]
    assert kind(device=device).fit(balance).scale_ == 1
    assert kind(device=device).fit_batches(np.split(balance, 3)).scale_ == 1


@pytest.mark.parametrize("kind", SPREADING)
@pytest.mark.parametrize(
    "X",
    [
        column(STEPS * 1e-9, np.float32),
        column((STEPS - 9) * 1e-30),
        column(1.7e9 + 128 * STEPS.clip(max=4), np.float32),
        column([*STEPS * 1e-9, -9999], np.float32),
        column([*(STEPS - 9) * 1e-9, 1e20], np.float32),
        column([*(STEPS - 9) * 1e-12, 1e36]),
        column([*(STEPS - 9) * 1e-4, 2], np.float16),
        column(0.5 + STEPS / 2048, np.float16),
    ],
    ids=["tiny", "tinier", "seconds", "fill", "signed fill", "wide fill", "half tail", "half"],
)
def test_small_spread_is_still_scaled(kind, X):
    scaler = kind().fit(X)
    assert_close(scaler.transform(X[:8]), truth(kind, X[:8], X))
