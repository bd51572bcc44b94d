"""Laws that hold on any data, tried on seeded random tables."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuscale as gs
from tests.scalers.oracles import AFFINE, COLUMNWISE, EVERY, INCREMENTAL, assert_close, make, truth

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=15)


@st.composite
def tables(draw, missing=True):
    """Positive multiples of 1/64, so that a shift or a change of unit rounds nothing."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = draw(st.integers(5, 60)), draw(st.integers(1, 5))
    distinct = draw(st.sampled_from([3, 20, 5000]))
    X = np.ceil(random.choice(random.lognormal(0, 1, distinct), shape) * 64) / 64
    if missing and draw(st.booleans()):
        X[3:][random.random(X[3:].shape) < 0.2] = np.nan
    return np.asarray(X, order=draw(st.sampled_from("CF")))


@pytest.mark.parametrize("kind", AFFINE)
@seeded
@given(X=tables(), offset=st.sampled_from([0, -3, 1e5]), dtype=st.sampled_from(["f4", "f8"]))
def test_results_are_the_formulas(kind, X, offset, dtype):
    X = (X + offset).astype(dtype)
    assert_close(kind().fit_transform(X), truth(kind, X))


@pytest.mark.parametrize("kind", COLUMNWISE)
@seeded
@given(X=tables())
def test_order_is_kept_and_the_inverse_returns(kind, X):
    scaler = make(kind)
    Z = scaler.fit_transform(X)
    assert not (np.diff(np.take_along_axis(Z, X.argsort(axis=0), axis=0), axis=0) < 0).any()
    assert_close(scaler.inverse_transform(Z), X, 1e-6 if kind is gs.PowerTransformer else 1e-12)


def exact_spread(kind, values):
    return AFFINE[kind]([Fraction(value) for value in values[~np.isnan(values)]])[1]


@pytest.mark.parametrize("kind", [*AFFINE, gs.QuantileTransformer])
@seeded
@given(X=tables(), power=st.integers(-900, 900), offset=st.integers(-(2**30), 2**30))
def test_unit_and_offset_do_not_matter(kind, X, power, offset):
    Z = make(kind).fit_transform(X)
    moved = make(kind).fit_transform((X + offset * (kind is not gs.MaxAbsScaler)) * 2.0**power)
    # A column without spread keeps its unit.
    spread = [kind not in AFFINE or exact_spread(kind, values) > 0 for values in X.T]
    assert_close(moved[:, spread], Z[:, spread])


@pytest.mark.parametrize("kind", INCREMENTAL)
@seeded
@given(X=tables(), cuts=st.sets(st.integers(1, 59), max_size=6))
def test_any_chunking_equals_the_whole(kind, X, cuts):
    X, scaler = X + 1e9, kind()
    for batch in np.split(X, sorted(cut for cut in cuts if cut < len(X))):
        scaler.partial_fit(batch)
    assert_close(scaler.transform(X), truth(kind, X))
    np.testing.assert_array_equal(scaler.n_samples_seen_, kind().fit(X).n_samples_seen_)


@pytest.mark.parametrize("kind", EVERY)
@settings(seeded, max_examples=5)
@given(data=st.data())
def test_the_gpu_equals_the_cpu(cupy, kind, data):
    X = data.draw(tables(missing=kind is not gs.Normalizer))
    want = make(kind, device="cpu").fit_transform(X)
    tolerance = 1e-6 if kind is gs.PowerTransformer else 1e-12
    assert_close(make(kind).fit_transform(cupy.asarray(X)), want, tolerance)
