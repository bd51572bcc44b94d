"""Quantiles found in passes have the bits of those found by sorting."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn import config_context

from gpuscale.backends.arrays import move
from gpuscale.backends.dispatch import backend_for
from gpuscale.sources.base import Part
from gpuscale.sources.pieces import cut
from gpuscale.sources.streamed import StreamedSource, merged
from gpuscale.summaries import Levels, interpolate

ROWS = 40_000
QUARTILES = Levels(np.array([25.0, 50.0, 75.0]), 100.0)
MANY = Levels(np.arange(200.0), 199.0)


class Blocks(StreamedSource):
    def __init__(self, blocks, gpu=None):
        super().__init__()
        self.blocks, self.gpu, self.passes = blocks, gpu, 0

    @property
    def backend_name(self):
        return backend_for(self.gpu).name

    def reduce(self, op):
        self.passes += 1
        total = None
        for number, block in enumerate(self.blocks()):
            part = Part(backend_for(self.gpu), move(block, self.gpu), position=(number,))
            total = merged(total, op(part))
        return total


def split(X, parts=3, gpu=None):
    return Blocks(lambda: np.array_split(X[:, :, None], parts), gpu)


def by_sorting(X, levels):
    ascending = np.sort(X.astype(np.float64), axis=0)
    count = (~np.isnan(ascending)).sum(axis=0)
    rank, fraction = levels.ranks(count)
    after = np.minimum(rank + 1, np.maximum(count - 1, 0))
    lower, upper = (np.take_along_axis(ascending, index, 0) for index in (rank, after))
    return interpolate(lower, upper, fraction)


def hard_columns(dtype, rows=ROWS):
    random, limits = np.random.default_rng(1), np.finfo(dtype)
    signs = random.choice([-1.0, 1.0], rows)
    columns = [
        random.normal(size=rows),
        -np.sort(random.exponential(size=rows)),
        np.arange(rows) % 2,
        signs * 0.0,
        np.where(random.random(rows) < 0.499, 0, random.random(rows)),
        random.integers(0, 5000, rows) + 1e-3 * random.random(rows),
        signs * 2.0 ** random.uniform(limits.minexp, limits.maxexp - 1, rows),
        signs * limits.max * random.uniform(0.9, 1, rows),
        random.integers(-999, 999, rows) * float(limits.smallest_subnormal),
        1 + limits.eps * random.integers(0, 9, rows),
        np.where(random.random(rows) < 0.5, signs * np.nan, random.random(rows)),
        np.where(np.arange(rows) % 9001 == 1, random.random(rows), -np.nan),
        np.full(rows, np.nan),
    ]
    return np.column_stack(columns).astype(dtype)


@pytest.mark.parametrize("working_memory", [1024, 0.01])
@pytest.mark.parametrize("levels", [QUARTILES, MANY], ids=["few", "many"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hard_columns_are_exact_under_any_budget(dtype, levels, working_memory):
    X = hard_columns(dtype)
    with config_context(working_memory=working_memory):
        assert_array_equal(split(X).quantiles(levels), by_sorting(X, levels))


@pytest.mark.parametrize("working_memory", [1024, 0.01])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances_from_a_center_are_exact(dtype, working_memory):
    X = hard_columns(dtype)
    center = by_sorting(X, QUARTILES)[0]
    with np.errstate(over="ignore"):
        wanted = by_sorting(np.abs(X - center), QUARTILES)
    with config_context(working_memory=working_memory):
        assert_array_equal(split(X).quantiles(QUARTILES, center), wanted)


@pytest.mark.parametrize("levels", [QUARTILES, MANY], ids=["few", "many"])
def test_device_blocks_are_exact(cupy, levels):
    X = hard_columns(np.float32, 17_000)
    source = split(X, 2, gpu=0)
    assert_array_equal(source.quantiles(levels), by_sorting(X, levels))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    values=st.lists(st.floats(allow_infinity=False, width=32), min_size=1, max_size=300),
    percents=st.lists(st.floats(0, 100), min_size=1, max_size=20),
    parts=st.integers(1, 5),
)
def test_any_values_at_any_levels(values, percents, parts):
    X = np.random.default_rng(0).choice(np.float32(values), (17_000, 1))
    levels = Levels(np.sort(percents), 100.0)
    with config_context(working_memory=0.001):
        assert_array_equal(split(X, parts).quantiles(levels), by_sorting(X, levels))


def test_a_misleading_sample_costs_passes_but_not_the_answer():
    X = np.random.default_rng(0).normal(size=(ROWS, 2))
    source = split(X)
    source.rows()
    source._survey.sample[:] += 50
    with config_context(working_memory=0.1):
        assert_array_equal(source.quantiles(QUARTILES), by_sorting(X, QUARTILES))
    assert source.passes > 3


def test_memory_does_not_grow_with_the_rows():
    def measure(blocks):
        source = Blocks(
            lambda: (np.random.default_rng(i).random((50_000, 2, 1)) for i in range(blocks))
        )
        tracemalloc.start()
        with config_context(working_memory=4):
            source.quantiles(MANY)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert measure(40) < 1.2 * measure(4)


def test_the_sample_is_even_and_repeats():
    X = np.arange(100_000.0)[:, None]
    uneven = np.split(X[:, :, None], [10, 1000, 90_000])
    first, second = (Blocks(lambda: uneven).survey(4000)[1].part.block.ravel() for _ in range(2))
    assert_array_equal(first, second)
    assert len(np.unique(first)) == 4000
    assert np.abs(np.sort(first) / 100_000 - np.linspace(0, 1, 4000)).max() < 0.03


def test_identical_parts_draw_different_rows():
    block = np.arange(1000.0)[:, None, None]
    sample = Blocks(lambda: [block] * 200).survey(200)[1].part.block
    assert len(np.unique(sample)) > 150


@pytest.mark.parametrize("values", [1, 6, 7, 30, 1000])
@pytest.mark.parametrize("shape", [(11, 3, 1), (1, 3, 11), (4, 3, 5)])
def test_pieces_cover_every_value_once(shape, values):
    seen = np.zeros(shape, int)
    for index in cut(shape, values):
        assert seen[index].size <= max(values, 3)
        seen[index] += 1
    assert (seen == 1).all()
