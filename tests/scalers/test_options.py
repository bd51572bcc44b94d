"""Parameters and methods that scikit-learn lacks, and changes made to a fitted scaler."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.exceptions import NotFittedError

import gpuscale as gs
from tests.scalers.oracles import assert_close, make, skewed

X = skewed()


def test_ddof_gives_the_sample_deviation_in_any_batches():
    weights = np.arange(40) % 3
    scaler = gs.StandardScaler(ddof=1)
    for rows in slice(7), slice(7, 40):
        scaler.partial_fit(X[rows], sample_weight=weights[rows])
    assert_close(scaler.var_, X.repeat(weights, axis=0).var(axis=0, ddof=1))


@pytest.mark.parametrize("ddof", [1, 2.5])
def test_ddof_is_judged_on_the_whole_stream(ddof, tmp_path):
    frame, scaler = pd.DataFrame(X.copy(), columns=["a", "b", "c"]), gs.StandardScaler(ddof=ddof)
    frame.loc[1:8, "b"] = np.nan
    for row in range(40):
        scaler.partial_fit(frame[row : row + 1])
        if row == 5:
            with pytest.raises(ValueError, match="weight of only 1 in column 'b'.*above ddof"):
                scaler.transform(frame)
            scaler.save(tmp_path / "waiting.json")
            scaler = gs.load(tmp_path / "waiting.json")
    want = np.nanstd(frame, axis=0, ddof=ddof)
    assert_close(scaler.scale_, want)
    assert_close(scaler.fit_batches([frame[:1], frame[1:]]).scale_, want)
    with pytest.raises(ValueError, match="above ddof"):
        scaler.fit(frame[:1])


def test_scales_beyond_float64_still_divide():
    huge = [-1.7e308, 1.7e308]
    assert_close(gs.scale(huge, ddof=1), np.array([-1, 1]) / np.sqrt(2))
    assert_close(gs.mad_scale(huge, unit_variance=True), stats.norm.ppf([0.25, 0.75]))
    with pytest.raises(ValueError, match="spread far beyond float64"):
        gs.robust_scale(np.repeat(huge, 50), quantile_range=(49, 51), unit_variance=True)


def test_robust_can_start_from_the_lower_quantile():
    low, high = np.percentile(X, [10, 60], axis=0)
    scaler = gs.RobustScaler(center="q1", quantile_range=(10, 60))
    assert_close(scaler.fit_transform(X), (X - low) / (high - low))


@pytest.mark.parametrize("params", [{}, {"unit_variance": True}, {"with_centering": False}])
def test_outlier_bounds_come_from_the_true_quartiles(params):
    data = np.column_stack([X, np.full(40, 7)])
    first, third = np.percentile(data, [25, 75], axis=0)
    bounds = gs.RobustScaler(**params).fit(data).outlier_bounds(3)
    assert_close(bounds, [first - 3 * (third - first), third + 3 * (third - first)])


@pytest.mark.parametrize("params", [{"quantile_range": (10, 90)}, {"with_scaling": False}])
def test_outlier_bounds_need_the_quartiles(params):
    with pytest.raises(ValueError, match="quartiles were not fitted"):
        gs.RobustScaler().fit(X).set_params(**params).fit(X).outlier_bounds()


def test_mad_options():
    normal = stats.median_abs_deviation(X, scale="normal")
    scaler = gs.MADScaler(unit_variance=True, with_centering=False)
    assert_close(scaler.fit_transform(X), X / normal)
    assert_close(gs.MADScaler(with_scaling=False).fit_transform(X), X - np.median(X, axis=0))


@pytest.mark.parametrize(
    ("kind", "names", "formula"),
    [
        (gs.StandardScaler, ["mean_", "scale_"], lambda s: (X - s.mean_) / s.scale_),
        (gs.MinMaxScaler, ["min_", "scale_"], lambda s: X * s.scale_ + s.min_),
        (gs.MaxAbsScaler, ["scale_"], lambda s: X / s.scale_),
        (gs.RobustScaler, ["center_", "scale_"], lambda s: (X - s.center_) / s.scale_),
        (gs.MADScaler, ["center_", "scale_"], lambda s: (X - s.center_) / s.scale_),
    ],
)
def test_changed_attributes_take_effect(kind, names, formula, device):
    scaler, by_hand = kind(device=device).fit(X), kind(device=device)
    for name in names:
        scaler.inverse_transform(scaler.transform(X))
        getattr(scaler, name)[1] *= 3
        assert_close(scaler.transform(X), formula(scaler))
        assert_close(scaler.inverse_transform(formula(scaler)), X)
        for value in 0.5, [2, 3, 4]:
            setattr(scaler, name, value)
            assert_close(scaler.transform(X), formula(scaler))
        setattr(by_hand, name, value)
    assert_close(by_hand.transform(X), formula(scaler))


def test_attributes_changed_in_other_ways_take_effect():
    scaler = gs.MaxAbsScaler().fit(X)
    scaler.transform(X)
    vars(scaler).update(scale_=pd.Series([2.0, 2, 2]))
    assert_close(scaler.transform(X), X / 2)
    scaler.scale_[1] = 4
    assert_close(scaler.transform(X), X / [2, 4, 2])
    for name in [name for name in vars(scaler) if name.endswith("_")]:
        delattr(scaler, name)
    with pytest.raises(NotFittedError):
        scaler.transform(X)


def test_partial_fit_continues_from_assigned_statistics():
    scaler = gs.StandardScaler().fit(X[30:])
    scaler.mean_, scaler.var_, scaler.n_samples_seen_ = X[:9].mean(axis=0), X[:9].var(axis=0), 9
    assert_close(scaler.partial_fit(X[9:]).scale_, X.std(axis=0))


def test_an_attribute_of_the_wrong_length_is_refused():
    scaler = gs.StandardScaler().fit(X)
    scaler.mean_ = np.zeros(2)
    with pytest.raises(ValueError, match="mean_ has 2 entries"):
        scaler.transform(X)


def test_parameters_set_after_a_transform_take_effect():
    scaler = gs.MinMaxScaler().fit(X)
    twin = copy.copy(scaler)
    assert scaler.transform(X * 2).max() > 1
    assert scaler.set_params(clip=True).transform(X * 2).max() == 1
    assert twin.transform(X * 2).max() > 1
    with pytest.raises(ValueError, match="'clip' parameter"):
        scaler.set_params(clip="no").transform(X)


def test_the_quantile_table_changes_by_assignment_only():
    scaler = make(gs.QuantileTransformer).fit(X)
    Z = scaler.transform(X)
    for frozen in scaler, pickle.loads(pickle.dumps(scaler, 4)), copy.deepcopy(scaler):
        with pytest.raises(ValueError, match="read-only"):
            frozen.quantiles_[0] = 0
    scaler.quantiles_ = mine = scaler.quantiles_ * 2
    mine[:] = 0
    assert_close(scaler.transform(X * 2), Z)
    scaler.references_ **= 2
    with pytest.raises(ValueError, match="references_"):
        scaler.transform(X)
