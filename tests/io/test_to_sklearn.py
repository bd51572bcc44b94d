import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import gpuscale as gs

X = np.random.default_rng(0).lognormal(size=(200, 4)) * [1, 1, 1, -1] + [0, 5, -2, 0]
CONVERTIBLE = [
    gs.MinMaxScaler((-1, 3), clip=True),
    gs.MinMaxScaler(quantile_range=(5, 95), clip=True),
    gs.MaxAbsScaler(clip=True),
    gs.StandardScaler(ddof=1),
    gs.StandardScaler(with_mean=False, with_std=False),
    gs.RobustScaler(quantile_range=(10, 90), unit_variance=True, center="q1"),
    gs.RobustScaler(with_centering=False),
    gs.MADScaler(unit_variance=True),
    gs.Normalizer("l1"),
    gs.PowerTransformer(),
    gs.PowerTransformer("box-cox", offset="auto"),
    gs.PowerTransformer(standardize=False, lambdas=[0, 2, 0.5, -1]),
    gs.QuantileTransformer(n_quantiles=30),
]


def data_for(scaler):
    return abs(X) if getattr(scaler, "method", "") == "box-cox" else X


@pytest.mark.parametrize("scaler", CONVERTIBLE, ids=repr)
def test_gives_the_same_output_without_gpuscale(scaler):
    data = data_for(scaler)
    scaler = clone(scaler).fit(data[:100])
    theirs, Z = scaler.to_sklearn(), scaler.transform(data)
    assert b"gpuscale" not in pickle.dumps(theirs)
    assert_allclose(theirs.transform(data), Z, 1e-9, 1e-9)
    assert_allclose(gs.from_sklearn(theirs).transform(data), Z, 1e-9, 1e-9)
    if hasattr(theirs, "inverse_transform"):
        assert_allclose(theirs.inverse_transform(Z), scaler.inverse_transform(Z), 1e-9, 1e-9)
    for name, value in vars(clone(theirs).fit(data[:100])).items():
        assert np.shape(getattr(theirs, name)) == np.shape(value), name
        assert not np.shares_memory(getattr(theirs, name), getattr(scaler, name, 0))


def test_names_output_and_the_count_carry_over():
    frame = pd.DataFrame(X, columns=list("abcd"))
    theirs = gs.StandardScaler().set_output(transform="pandas").fit(frame[:50]).to_sklearn()
    want = gs.StandardScaler().set_output(transform="pandas").fit_transform(frame)
    pd.testing.assert_frame_equal(theirs.partial_fit(frame[50:]).transform(frame), want)


def test_power_columns_without_spread_or_values():
    data = np.column_stack([X[:, 0], np.full(200, 1e12), np.full(200, np.nan), X[:, 0] > 3])
    scaler = gs.PowerTransformer().fit(data)
    assert_allclose(scaler.to_sklearn().transform(data), scaler.transform(data), 1e-9, 1e-3)


class Doubling(gs.MaxAbsScaler):
    def transform(self, X):
        return super().transform(X) * 2


@pytest.mark.parametrize(
    ("scaler", "data", "cause"),
    [
        (gs.StandardScaler(columns=["a"]), pd.DataFrame({"a": X[:, 0]}), "'columns'"),
        (gs.StandardScaler(clip=3), X, "'clip'"),
        (gs.PowerTransformer(soft_clip=3), X, "'soft_clip'"),
        (gs.AsinhTransformer(), X, "AsinhTransformer.*no such class"),
        (gs.MinMaxScaler(channel_axis=0), X, "'channel_axis'"),
        (gs.PowerTransformer("box-cox", offset="auto"), X, "'offset'"),
        (gs.PowerTransformer(lambdas=-8), 2000 + X, "standardize=True.*merges"),
        (gs.LogTransformer(), abs(X), "LogTransformer.*no such class"),
        (gs.RobustScaler(), np.tile([-1.5e308, 1.6e308], 4), "scale_ beyond float64"),
        (Doubling(), X, "subclass"),
    ],
)
def test_what_sklearn_lacks_is_refused_by_name(scaler, data, cause):
    with pytest.raises(ValueError, match=cause):
        clone(scaler).fit(data).to_sklearn()


def test_needs_a_fit():
    with pytest.raises(NotFittedError):
        gs.StandardScaler().to_sklearn()
