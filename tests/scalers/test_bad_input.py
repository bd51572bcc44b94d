"""Bad input gets an error that names the cause, and costs neither the data nor the earlier fit."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import sklearn
from sklearn.exceptions import NotFittedError

import gpuscale as gs
from tests.scalers.oracles import COLUMNWISE, EVERY, INCREMENTAL, assert_close, make, skewed


def spoiled(value):
    X = skewed()
    X[7, 2] = value
    return X


@pytest.mark.parametrize("value", [np.inf, -np.inf])
@pytest.mark.parametrize("kind", EVERY)
def test_infinity_is_refused_and_nothing_is_lost(kind, value, device):
    scaler, X = make(kind, device=device).fit(skewed()), spoiled(value)
    state = pickle.dumps(scaler)
    for name in "fit", "partial_fit", "fit_transform", "transform", "inverse_transform":
        for params in ({}, {"copy": False})[: 1 + name.startswith(("transform", "inverse"))]:
            if hasattr(scaler, name):
                with pytest.raises(
                    ValueError, match="contains infinity or a value too large.* column 2"
                ):
                    getattr(scaler, name)(X, **params)
    assert pickle.dumps(scaler) == state
    np.testing.assert_array_equal(X, spoiled(value))


def test_normalizer_refuses_nan(device):
    for method in "fit", "transform":
        with pytest.raises(ValueError, match="contains NaN in column 2"):
            getattr(gs.Normalizer(device=device), method)(spoiled(np.nan))


@pytest.mark.parametrize("copy", [True, False])
def test_assume_finite_skips_the_check_in_transform_only(copy, device):
    scaler = gs.MaxAbsScaler(copy=copy, device=device).fit(skewed())
    with sklearn.config_context(assume_finite=True):
        assert_close(scaler.transform(spoiled(np.inf))[:7], skewed()[:7] / scaler.scale_)
        with pytest.raises(ValueError, match="infinity"):
            scaler.fit(spoiled(np.inf))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (np.empty((0, 3)), ValueError, r"0 sample\(s\) \(shape=\(0, 3\)\)"),
        (np.empty((4, 0)), ValueError, r"0 feature\(s\) \(shape=\(4, 0\)\)"),
        ([], ValueError, r"0 sample\(s\)"),
        (2.5, ValueError, "got scalar array"),
        (None, ValueError, "got scalar array"),
        (np.ones((2, 3, 3)), ValueError, "dim 3.*channel_axis"),
        (np.ones((2, 3), complex), ValueError, "Complex data not supported"),
        ([["1", "x", "3"]], ValueError, "could not convert string to float"),
        ([[1, 2, 3], [4]], ValueError, "inhomogeneous"),
        (np.zeros((2, 3), "M8[s]"), ValueError, "datetime64"),
    ],
)
def test_input_that_is_no_table_of_numbers(X, error, message):
    scaler = gs.StandardScaler().fit(skewed())
    for method in scaler.fit, scaler.partial_fit, scaler.transform, scaler.inverse_transform:
        with pytest.raises(error, match=message):
            method(X)
    assert scaler.n_samples_seen_ == 40


@pytest.mark.parametrize("kind", COLUMNWISE)
def test_a_wrong_feature_count(kind):
    scaler = make(kind).fit(skewed())
    for name in ["transform", "inverse_transform"] + ["partial_fit"] * (kind in INCREMENTAL):
        with pytest.raises(
            ValueError, match=f"X has 1 features, but {kind.__name__} is expecting 3"
        ):
            getattr(scaler, name)(skewed(features=1))
        with pytest.raises(ValueError, match="Reshape your data"):
            getattr(scaler, name)(np.ones(3))


def test_one_dimension_is_refused_where_it_cannot_be_a_target():
    with pytest.raises(ValueError, match="Reshape your data"):
        gs.StandardScaler().fit([1, 2, 3], [0, 1, 0])
    for method in gs.Normalizer().fit, gs.Normalizer().transform:
        with pytest.raises(ValueError, match="Reshape your data"):
            method([1, 2, 3])


@pytest.mark.parametrize("kind", COLUMNWISE)
def test_use_before_a_successful_fit(kind):
    scaler = make(kind)
    with pytest.raises(ValueError, match="infinity"):
        scaler.fit(spoiled(np.inf))
    for method in scaler.transform, scaler.inverse_transform:
        with pytest.raises(NotFittedError):
            method(skewed())


@pytest.mark.parametrize(
    ("scaler", "message"),
    [
        (gs.MinMaxScaler((1, 1)), "Minimum of desired feature range must be smaller"),
        (gs.MinMaxScaler((0, np.inf)), "must be finite"),
        (gs.MinMaxScaler((0, np.nan)), "must be finite"),
        (gs.MinMaxScaler((0, 1, 2)), "two numbers"),
        (gs.RobustScaler(quantile_range=(80, 20)), "Invalid quantile range"),
        (gs.RobustScaler(quantile_range=(0, 101)), "Invalid quantile range"),
        (gs.RobustScaler(quantile_range=(0, 100), unit_variance=True), "unit_variance"),
        (gs.RobustScaler(quantile_range=(30, 30), unit_variance=True), "unit_variance"),
        (gs.QuantileTransformer(subsample=10), "cannot be greater than the number of samples"),
        (gs.StandardScaler(ddof=40), "only 40 in column 0.*ddof=40"),
        (gs.StandardScaler(device="gpu"), "'device' parameter"),
        (gs.StandardScaler(channel_axis=2), "out of range"),
        (gs.StandardScaler(columns=["a"]), "needs X to be a frame"),
        (gs.StandardScaler(columns=["a", "a"]), "distinct names"),
        (gs.StandardScaler(columns={"a"}), "distinct names"),
        (gs.StandardScaler(columns=[True, False]), "distinct names"),
        (gs.StandardScaler(columns="a"), "'columns' parameter"),
    ],
    ids=str,
)
def test_bad_parameters(scaler, message):
    with pytest.raises(ValueError, match=message):
        scaler.fit(skewed())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([2, 2, -1], "Negative values"),
        ([1, np.nan, 1], "NaN or infinity"),
        ([0, 0, 0], "at least one non-zero"),
        ([1, 2], r"shape == \(2,\), expected \(3,\)"),
        ([[1], [2], [3]], "1D array or scalar"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        gs.StandardScaler().fit([[1], [2], [50]], sample_weight=weights)


@pytest.mark.parametrize("kind", [gs.Normalizer, gs.MaxAbsScaler])
def test_a_failed_fit_transform_in_place_keeps_the_data_and_the_fit(kind, device):
    scaler, X = kind(copy=False, device=device).fit(skewed(features=2)), spoiled(np.inf)
    with sklearn.config_context(assume_finite=True), pytest.raises(ValueError, match="column 2"):
        scaler.fit_transform(X)
    assert scaler.n_features_in_ == 2
    np.testing.assert_array_equal(X, spoiled(np.inf))


def test_infinity_is_refused_even_where_the_fit_would_not_count_it(device):
    X = spoiled(np.inf)
    with pytest.raises(ValueError, match="infinity"):
        gs.StandardScaler(device=device).fit_transform(X, sample_weight=np.arange(40) != 7)
    with pytest.raises(ValueError, match="infinity"):
        make(gs.QuantileTransformer, subsample=3, random_state=0, device=device).fit_transform(X)


SPIKE = np.float16([[0], [0.001], [0.002], [0.003], [500]])


@pytest.mark.parametrize("kind", [gs.RobustScaler, gs.MADScaler])
def test_overflow_warns_and_is_refused_in_place(kind, device):
    with pytest.warns(UserWarning, match="overflow the output's dtype") as seen:
        assert kind(device=device).fit_transform(SPIKE)[-1] == np.inf
    assert [warning.filename for warning in seen] == [__file__]
    scaler, X = kind(copy=False, device=device).fit([[0.0], [1.0]]), SPIKE.copy()
    state = pickle.dumps(scaler)
    with pytest.raises(ValueError, match="would overflow"):
        scaler.fit_transform(X)
    assert pickle.dumps(scaler) == state
    with pytest.raises(ValueError, match="would overflow"):
        scaler.fit(X).transform(X)
    np.testing.assert_array_equal(X, SPIKE)


@pytest.mark.parametrize(
    ("scaler", "X", "params"),
    [
        (gs.MinMaxScaler((0, 1e6)), [0, 1], {}),
        (gs.StandardScaler(with_mean=False, with_std=True), [60000] * 9999 + [60032], {}),
        (gs.StandardScaler(with_std=False), [-60000] * 9 + [60000], {}),
        (gs.StandardScaler(), [0, 0.001, 500], {"sample_weight": [1, 1, 0]}),
        (gs.LogTransformer(base=1.00001), [0, 9], {}),
        (gs.PowerTransformer(lambdas=3, standardize=False), [0, 100], {}),
    ],
)
def test_a_fit_does_not_rule_out_overflow_where_it_can_happen(scaler, X, params):
    with pytest.warns(UserWarning, match="overflow the output's dtype"):
        scaler.fit_transform(np.float16(X), **params)


def test_sparse_overflow_is_refused_in_place():
    scaler, X = gs.MaxAbsScaler().fit([[1e-30]]), scipy.sparse.csr_array(np.float32([[1e30]]))
    with pytest.raises(ValueError, match="would overflow"):
        scaler.transform(X, copy=False)
    assert X.data == np.float32(1e30)
    with pytest.warns(UserWarning, match="overflow the output's dtype"):
        scaler.transform(X)


@pytest.mark.parametrize("library", ["pandas", "excel"])
@pytest.mark.parametrize("X", [np.ones((2, 3, 4)), scipy.sparse.csr_array(np.ones((2, 3)))])
def test_an_output_that_cannot_be_a_frame_is_refused_before_writing(X, library):
    pytest.importorskip("pandas")
    X = X * 5
    scaler = gs.MaxAbsScaler(copy=False, channel_axis=1).set_output(transform=library)
    for method in scaler.fit_transform, scaler.fit(X).transform:
        with pytest.raises(ValueError, match="set_output|output config"):
            method(X)
        assert X.max() == 5


def test_what_holds_data_but_is_none_is_told_the_way_out():
    class AnnData:
        X = obs = np.ones((2, 2))

    with pytest.raises(TypeError, match=r"adata\.X"):
        gs.StandardScaler().fit(AnnData())
    with pytest.raises(TypeError, match="fit_batches"):
        gs.StandardScaler().fit(batch for batch in [skewed()])
    data = pytest.importorskip("torch.utils.data")
    for X in data.DataLoader(skewed(), 8), data.TensorDataset(*data.DataLoader(skewed(), 99)):
        with pytest.raises(TypeError, match=f"{type(X).__name__}.*fit_batches"):
            gs.StandardScaler().fit(X)
