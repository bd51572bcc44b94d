"""Quantiles have the CPU's bits, on every path that selection can take."""

import numpy as np
import pytest

from gpuscale.summaries import Levels
from tests.cuda.parity import MEDIAN, QUARTILES, Pair, even_levels
from tests.cuda.samples import COLUMNS, DENSE, FLOATS, INTEGERS, LAYOUTS, awkward_for_bins, table

ENDS = Levels(np.array([0, 0.001, 33.3, 99.999, 100]), 100)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [203, 3001])
def test_layouts(thread_order, rows, layout):
    Pair(table(rows, len(COLUMNS)), layout).quantiles()


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 3), (3, 700), (1100, 67), (4099, 1), (100_003, 3), (65_536, 16)], ids=str
)
def test_shapes(shape, layout):
    pair = Pair(table(*shape), layout)
    pair.quantiles(ENDS)
    pair.deviations()


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_dtypes(dtype):
    pair = Pair(table(3001, len(COLUMNS), dtype))
    pair.quantiles()
    pair.deviations()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("levels", "rows"),
    [(2, 3001), (17, 3001), (1000, 10), (1000, 2000), (1000, 2001), (1000, 20_011), (5000, 4097)],
)
def test_many_levels(levels, rows, dtype):
    Pair(table(rows, 7, dtype, kinds=list(COLUMNS)[1::2])).quantiles(even_levels(levels))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("levels", [QUARTILES, ENDS, even_levels(101)], ids=["3", "5", "101"])
def test_values_that_defeat_evenly_spaced_bins(thread_order, tune, levels, dtype):
    tune(WORK_BYTES=0)  # or every bin would have room
    Pair(awkward_for_bins(5003, dtype)).quantiles(levels)


@pytest.mark.parametrize("rows", [1, 200, 3000, 3001])
def test_the_averaged_inverted_cdf(rows):
    levels = Levels(np.arange(21.0), 20, "averaged_inverted_cdf")
    Pair(table(rows, len(COLUMNS))).quantiles(levels)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_deviations_of_values_at_the_ends_of_the_range(dtype):
    Pair(awkward_for_bins(5003, dtype)).deviations()


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("levels", [QUARTILES, even_levels(101)], ids=["3 levels", "101 levels"])
def test_bins_too_full_to_gather_are_narrowed(thread_order, tune, levels, layout):
    tune(FULLEST_BIN=1)
    Pair(table(3001, 8), layout).quantiles(levels)


def test_infinity_in_a_later_group_of_columns_is_named(tune):
    tune(WORK_BYTES=0)
    X = table(3001, 9)
    X[5, 7] = np.inf
    pair = Pair(X)
    with pytest.raises(ValueError, match="column 7"):
        pair.cuda.quantiles(pair.device, MEDIAN)
