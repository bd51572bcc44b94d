from dataclasses import replace

import numpy as np
import pytest

from gpuscale.backends.cpu.power_sums import power_sums
from gpuscale.summaries import POWER_TERMS, PowerProbe
from tests.power.oracle import mp


def probe_for(anchors, rate, stretch, features):
    sides = len(anchors)
    anchor = np.repeat(np.array(anchors, float)[:, None], features, axis=1)
    offset, zeros = np.full(features, sides - 1.0), np.zeros(features)
    return PowerProbe(offset, zeros, anchor, anchor * 0 + stretch, anchor * 0 + rate, True)


def exact_series(values, offset, anchor, rate, stretch):
    logs = [stretch * mp.log((mp.mpf(a) + offset) / (mp.mpf(anchor) + offset)) for a in values]

    def total(power):
        def at(r):
            return sum((u * mp.hyp1f1(1, 2, r * u)) ** power for u in logs)

        return [float(term) for term in mp.taylor(at, rate, POWER_TERMS - 1)]

    return float(sum(logs)), total(1), total(2)


# The series in moments gives way to exponentials at |rate * u| = 0.25.
@pytest.mark.parametrize("rate", [0, 1e-9, 0.2, 0.26, -0.3, 3, -40])
@pytest.mark.parametrize(
    ("values", "anchors", "stretch"),
    [
        ([0.4, 1, 1.5, 2.7], [1], 1),
        ([-1.7, -0.2, 0, 0.5, 1.7], [0, 0], 1),
        (1.7e15 + np.array([0, 3, 400, 1000]), [1.7e15 + 100], 1.7e12),
    ],
)
def test_sums_match_the_taylor_series(values, anchors, stretch, rate):
    x = np.append(values, np.nan)
    sums = power_sums(x.reshape(-1, 1, 1), probe_for(anchors, rate, stretch, 1))
    for side, own in enumerate([x[x >= 0], -x[x < 0]][: len(anchors)]):
        logs, first, second = exact_series(own, len(anchors) - 1, anchors[side], rate, stretch)
        assert sums.count[side, 0] == len(own)
        np.testing.assert_allclose(sums.logs[side, 0], logs, rtol=1e-13)
        for got, want in ((sums.values, first), (sums.squares, second)):
            # Each later term is multiplied by one more small step.
            room = 1e-12 * 30.0 ** np.arange(POWER_TERMS) * np.abs(want).max()
            assert (abs(got[:, side, 0] - want) <= room).all()


@pytest.mark.parametrize("shift", [0, np.linspace(-3, 3, 37)], ids=["alike", "unlike"])
def test_tiles_and_layouts_add_up_to_each_column_alone(shift):
    random = np.random.default_rng(0)
    X = (random.normal(size=(4099, 37)) + shift).astype(np.float32)
    X[random.random(X.shape) < 0.1] = np.nan
    rate = np.linspace(-0.5, 0.5, 37)
    alone = [power_sums(X[:, j, None, None], probe_for([0, 0], rate[j], 1, 1)) for j in range(37)]
    before = X.copy()
    for block in (X[:, :, None], np.ascontiguousarray(X.T)[None]):
        sums = power_sums(block, probe_for([0, 0], rate, 1, 37))
        for name, got in vars(sums).items():
            want = np.concatenate([getattr(each, name) for each in alone], axis=-1)
            np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(X, before)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_thread_count_changes_no_bit(dtype, monkeypatch):
    block = np.random.default_rng(0).normal(size=(300_000, 3, 1)).astype(dtype)
    results = []
    for threads in ("1", "2"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results.append(power_sums(block, replace(probe_for([0, 0], 1, 1, 3), precise=False)))
    np.testing.assert_equal(vars(results[0]), vars(results[1]))


@pytest.mark.parametrize("rate", [0, 0.9, 1.2, -4])
@pytest.mark.parametrize("spread", [1e-3, 1])
@pytest.mark.parametrize("anchors", [[5], [0, 0], [3, 2]], ids=str)
def test_float32_arithmetic_agrees_with_float64(anchors, spread, rate):
    random = np.random.default_rng(1)
    X = anchors[0] + spread * random.uniform(-4, 4, (5003, 3, 1))
    X = np.where(random.random(X.shape) < 0.05, np.nan, X).astype(np.float32)
    probe = probe_for(anchors, rate, 0.6 / spread, 3)
    got, want = power_sums(X, replace(probe, precise=False)), power_sums(X, probe)
    np.testing.assert_array_equal(got.count, want.count)
    assert (got.squares != want.squares).any()
    for k in range(POWER_TERMS):
        room = 3e-7 * 4**k * np.maximum(want.count, abs(want.squares[0]))
        assert (abs(got.values[k] - want.values[k]) <= room).all()
        assert (abs(got.squares[k] - want.squares[k]) <= room).all()


def test_few_close_values_are_summed_in_float64():
    block = np.resize(np.float32([10, 11, 11, 12, 13]), (5000, 1, 1))
    probe = probe_for([11], 2, 4, 1)
    got, want = power_sums(block, replace(probe, precise=False)), power_sums(block, probe)
    np.testing.assert_equal(vars(got), vars(want))
