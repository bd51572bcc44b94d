"""Extrema, moments, power sums and samples of rows agree with the CPU's."""

import numpy as np
import pytest

from gpuscale.errors import BadColumnError
from tests.cuda.parity import QUARTILES, Pair
from tests.cuda.samples import DENSE, FLOATS, INTEGERS, LAYOUTS, table

SHAPES = [(1, 1), (1, 5), (2, 3), (31, 1), (4099, 1), (1023, 2), (1025, 3), (257, 4), (513, 16)]
SHAPES += [(101, 127), (64, 128), (33, 257), (9, 1023), (8, 1024), (7, 1025), (5, 4099)]


def all_statistics(pair):
    pair.extrema()
    pair.moments()
    pair.moments(weighted=True)
    pair.power_sums(sides=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("features", [16, 19])
def test_layouts(thread_order, layout, features):
    pair = Pair(table(1003, features), layout)
    all_statistics(pair)
    pair.take_rows()


@pytest.mark.parametrize("layout", [*DENSE, "images"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(layout, shape):
    all_statistics(Pair(table(*shape), layout))


@pytest.mark.parametrize("layout", DENSE)
def test_100_000_features(layout):
    pair = Pair(np.tile(table(3, 100), 1000), layout)
    pair.extrema()
    pair.moments()


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_dtypes(layout, dtype):
    pair = Pair(table(1003, 17, dtype), layout)
    pair.extrema()
    pair.moments()
    pair.take_rows()


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "precise"), [("f2", False), ("f4", False), ("f4", True), ("f8", True), ("i2", True)]
)
def test_power_sums(layout, sides, dtype, precise):
    Pair(table(2001, 17, dtype), layout).power_sums(sides, precise)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(
    ("dtype", "size", "shift"),
    [
        ("f4", 3e38, 0),
        ("f4", 1e-30, 0),
        ("f4", 1e-42, 0),
        ("f4", 4, 1e7),
        ("f8", 1.7e308, 0),
        ("f8", 1e160, 0),
        ("f8", 1e-200, 0),
        ("f8", 1e-3, 1.7e9),
    ],
)
def test_moments_neither_overflow_nor_cancel(layout, dtype, size, shift):
    X = np.random.default_rng(0).uniform(-1, 1, (3001, 3)) * [size, 1, size] + shift
    pair = Pair(X.astype(dtype), layout)
    pair.extrema()
    pair.moments()
    pair.moments(weighted=True)


@pytest.mark.parametrize("layout", [*DENSE, "every other"])
@pytest.mark.parametrize(("row", "value"), [(0, np.inf), (500, -np.inf), (1002, np.inf)])
def test_infinity_is_refused_by_column(layout, row, value):
    X = table(1003, 7)
    X[row, 3] = value
    pair = Pair(X, layout)
    cuda = pair.cuda
    for statistic in (cuda.extrema, cuda.moments, lambda block: cuda.quantiles(block, QUARTILES)):
        with pytest.raises(BadColumnError, match="infinity in column 3"):
            statistic(pair.device)


def test_a_broadcast_row(cupy):
    pair = Pair(table(1, 16))
    pair.host = np.broadcast_to(pair.host, (300, 16, 1))
    pair.device = cupy.broadcast_to(pair.device, (300, 16, 1))
    all_statistics(pair)
    pair.quantiles()
