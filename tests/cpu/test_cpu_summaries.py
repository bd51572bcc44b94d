"""Extrema and moments against NumPy and exact fractions."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest

from gpuscale.backends.cpu import moments
from gpuscale.errors import BadColumnError
from tests.cpu.blocks import (
    CPU,
    DTYPES,
    KINDS,
    LAYOUTS,
    SHAPES,
    assert_close,
    column,
    sample,
    table_of,
)

pytestmark = pytest.mark.filterwarnings("error")

STEPS = np.array([1, 2, 4, 7, 11, 19])


def check_summaries(block):
    X = np.ma.masked_invalid(np.asfortranarray(table_of(block)))
    extrema, found = CPU.extrema(block), CPU.moments(block)
    assert extrema.rows == len(X)
    np.testing.assert_array_equal(extrema.has_nan, X.count(axis=0) < len(X))
    np.testing.assert_array_equal(extrema.minimum, X.min(axis=0).filled(np.nan))
    np.testing.assert_array_equal(extrema.maximum, X.max(axis=0).filled(np.nan))
    np.testing.assert_array_equal(found.count, X.count(axis=0))
    assert_close(found.mean, X.mean(axis=0).filled(np.nan), 1e-13)
    assert_close(found.std, X.std(axis=0).filled(np.nan), 1e-13)


def check_exactly(values, weights=None):
    """The mean is within 1e-13 deviations of the truth, and so is the deviation."""
    found = CPU.moments(values, None if weights is None else column(weights))
    if weights is None:
        values, weights = np.unique(values, return_counts=True)
    pairs = [
        (Fraction(float(x)), Fraction(float(w))) for x, w in zip(values.flat, weights, strict=True)
    ]
    total = sum(w for _, w in pairs)
    mean = sum(x * w for x, w in pairs) / total
    variance = sum(w * (x - mean) ** 2 for x, w in pairs) / total
    std = float(mpmath.sqrt(mpmath.mpf(variance.numerator) / variance.denominator))
    assert found.count[0] == pytest.approx(float(total), rel=1e-15)
    assert abs(Fraction(found.mean[0]) + Fraction(found.mean_low[0]) - mean) <= 1e-13 * std
    assert abs(found.std[0] - std) <= 1e-13 * std


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_shape_and_layout(shape, layout):
    check_summaries(LAYOUTS[layout](sample(shape, kind="missing")))


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data(kind, layout):
    check_summaries(LAYOUTS[layout](sample((60_001, 5), "f8", kind)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(dtype):
    check_summaries(sample((999, 3), dtype)[..., None])


def test_nan_that_starts_in_a_late_tile():
    X = sample((1_100_000, 4))
    X[-70_000, 2] = np.nan
    check_summaries(X[..., None])


@pytest.mark.parametrize(
    "values",
    [
        column(STEPS * 3e24, "f4"),
        column(STEPS * 1e-44, "f4"),
        column(52.37 + STEPS * 1e-4, "f4"),
        column(700.1 + np.arange(600_000) % 11, "f4"),
        column(STEPS * 1e200),
        column(STEPS * 1e-200),
        column(STEPS * 1e-160),
        column([0, 0, 0, 0, 0, 0, 0, 0, 1e-170]),
        column([-1.7e308, 1.7e308, 1.6e308, 1e308]),
        column(1.7e15 + np.arange(10_000) % 1000),
        column([0.7, np.nextafter(0.7, 1)] * 10),
        column([1e15, *np.arange(5000) % 7]),
        column([-128, 127, 3], np.int8),
        column([np.iinfo(np.int64).min, 3, 2**62], np.int64),
    ],
    ids=lambda values: f"{values.dtype}-{values.flat[-1]:g}",
)
def test_hard_moments(values):
    check_exactly(values)


@pytest.mark.parametrize(("outlier", "passes"), [(0.5, 1), (1e9, 2)])
def test_a_shift_far_from_the_mean_costs_a_second_pass(outlier, passes, monkeypatch):
    values = column(np.arange(80_000) % 3 * 0.1)
    values[10_000::20_000] = outlier
    calls = []
    summarise = moments.summarise
    monkeypatch.setattr(moments, "summarise", lambda *args: calls.append(1) or summarise(*args))
    check_exactly(values)
    assert len(calls) == passes


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("value", [0.0, 0.1, -1234.567, 1e-40, 3e38])
def test_a_constant_column_has_no_spread_at_all(value, dtype):
    values = column([value] * 9001, dtype)
    for missing in (slice(0), slice(5, None)):
        values[missing] = np.nan
        found = CPU.moments(values)
        assert (found.mean, found.mean_low, found.std) == (values[0, 0], 0, 0)


@pytest.mark.parametrize("unit", [1, 1e9, 1e300, 1e-300])
def test_weights_count_rows_in_any_unit(unit):
    check_exactly(column([*(1.7e9 + 100 * STEPS), 1e300]), np.array([1, 2, 1, 3, 1, 2, 0]) * unit)


def test_rows_without_weight_do_not_hide_a_constant_column():
    weights = [1, 0, 0.3, 0, 0.7, 0, 0, 0]
    check_exactly(column([0.1, 5, 0.1, 6, 0.1, 7, 8, 9]), weights)


@pytest.mark.parametrize("weightless", [5, -1e300])
@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_rows_without_weight_do_not_decide_the_range(unit, weightless):
    check_exactly(column([unit, 3 * unit, weightless]), [1, 1, 0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_in_every_layout(layout):
    X = sample((90_000, 3), kind="missing")
    block, weights = LAYOUTS[layout](X), LAYOUTS[layout](np.arange(len(X))[:, None] % 4.0)
    found = CPU.moments(block, weights)
    repeated = X.astype(float).repeat(np.arange(len(X)) % 4, axis=0)
    np.testing.assert_array_equal(found.count, (~np.isnan(repeated)).sum(axis=0))
    assert_close(found.mean, np.nanmean(repeated, axis=0), 1e-13)
    assert_close(found.std, np.nanstd(repeated, axis=0), 1e-12)


@pytest.mark.parametrize("summary", [CPU.extrema, CPU.moments])
@pytest.mark.parametrize("bad", [[np.inf], [-np.inf, np.inf], [np.nan, -np.inf]])
def test_infinity_names_its_column(summary, bad):
    X = sample((8, 4))
    X[1 : 1 + len(bad), 2] = bad
    with pytest.raises(BadColumnError, match="infinity in column 2"):
        summary(X[..., None])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_take_rows(layout):
    block, rows = LAYOUTS[layout](sample((30, 4))), np.array([29, 0, 7, 7])
    np.testing.assert_array_equal(table_of(CPU.take_rows(block, rows)), table_of(block)[rows])
