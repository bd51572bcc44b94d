"""Moments of float32 are summed in float32, and must still be those of a float64 sum."""

import numpy as np
import pytest

import gpuscale as gs
from tests.cuda.parity import Pair
from tests.cuda.samples import COLUMNS, DENSE, awkward_for_bins, table

ROWS = 20_003
LARGEST, SUBNORMAL = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal


def beside(rows, at, value):
    return np.where(np.arange(ROWS) == at, value, rows)


def hard_columns():
    random = np.random.default_rng(0)
    noise, signs = random.standard_normal(ROWS), random.choice([-1, 1], ROWS)
    growing = np.geomspace(1e-44, 3e38, ROWS)
    columns = [
        *(offset + noise for offset in (3, 9, 100, 1e4, 1.6e7)),
        *(unit * (noise + offset) for unit in (1e-42, 1e-38, 1e-20, 1e35) for offset in (0, 300)),
        beside(0, ROWS // 2, SUBNORMAL),
        beside(LARGEST, 5, np.nextafter(LARGEST, np.float32(0))),
        np.where(noise > -2, np.nan, 1e6 + noise),
        np.sort(np.exp(3 * noise)),
        np.linspace(-1e-3, 1e3, ROWS),
        growing,
        growing[::-1] * signs,
        random.standard_cauchy(ROWS),
    ]
    return np.stack(columns, axis=1).astype(np.float32)


def lone_outliers():
    """Next to no spread, and a few values far from the rest: the same roundings recur."""
    tight = (2.7, 1e3 + np.random.default_rng(0).standard_normal(ROWS))
    outliers = [(at, value) for at in (0, ROWS - 1) for value in (0, 3.9, -1e30)]
    columns = [beside(x, *outlier) for x in tight for outlier in outliers]
    columns += [np.where(np.arange(ROWS) < zeros, 0, 2.7) for zeros in (20, 1000, 9000)]
    columns.append(beside(2.7, 9, np.nextafter(np.float32(2.7), np.float32(9))))
    return np.stack(columns, axis=1).astype(np.float32)


@pytest.mark.parametrize("layout", [*DENSE, "every other"])
@pytest.mark.parametrize("long_lanes", [False, True])
def test_hard_columns(tune, layout, long_lanes):
    if long_lanes:  # as on a large array
        tune(PARTIAL_BYTES=1)
    awkward, ordinary = awkward_for_bins(ROWS, "f4"), table(ROWS, len(COLUMNS))
    for X in (hard_columns(), lone_outliers(), awkward, ordinary):
        Pair(X, layout).moments()


def test_a_fit_to_float32_batches_serves_float64_input(cupy, tune):
    tune(PARTIAL_BYTES=1)
    X, scaler = lone_outliers()[:, :-1], gs.StandardScaler()
    for batch in np.array_split(X, 3):
        scaler.partial_fit(cupy.asarray(batch))
    wide = X.astype(np.float64)
    np.testing.assert_allclose(scaler.scale_, gs.StandardScaler().fit(wide).scale_, rtol=1e-12)


def test_a_constant_column_has_no_spread_at_all(cupy):
    values = np.float32([0, -0.0, SUBNORMAL, 1e-38, 2.7, -LARGEST])
    pair = Pair(np.tile(values, (ROWS, 1)))
    moments = pair.cuda.moments(pair.device)
    assert moments.mean.tolist() == values.tolist()
    assert not moments.std.any()


def test_every_range_takes_one_read(cupy, emulator):
    pair = Pair(hard_columns())
    pair.cuda.moments(pair.device)
    assert sum(launch.name.startswith("summarise") for launch in emulator.launches) == 1
