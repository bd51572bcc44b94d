import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import config_context, preprocessing

import gpuscale as gs
from tests.scalers.oracles import assert_close, skewed

CALLS = [
    (gs.scale, gs.StandardScaler, {"with_mean": False, "ddof": 1}),
    (gs.minmax_scale, gs.MinMaxScaler, {"feature_range": (2, 3), "clip": True}),
    (gs.maxabs_scale, gs.MaxAbsScaler, {"clip": True}),
    (gs.robust_scale, gs.RobustScaler, {"quantile_range": (10, 80), "center": "q1"}),
    (gs.mad_scale, gs.MADScaler, {"unit_variance": True}),
    (gs.log_transform, gs.LogTransformer, {"offset": 2.0, "base": 10}),
    (gs.asinh_transform, gs.AsinhTransformer, {"cofactor": 5.0}),
    (gs.power_transform, gs.PowerTransformer, {"method": "box-cox", "offset": 1.0}),
    (gs.quantile_transform, gs.QuantileTransformer, {"n_quantiles": 5}),
]


@pytest.mark.parametrize(("function", "kind", "params"), CALLS)
def test_a_function_is_its_class(function, kind, params):
    X = skewed()
    want = kind(**params).fit_transform(X)
    assert_close(function(X, **kind(**params).get_params()), want)
    assert_close(function(X[:, 0], **params), want[:, 0], 1e-8)
    for across in X.T, X.T.tolist(), pd.DataFrame(X.T):
        assert_close(function(across, axis=1, **params), want.T, 1e-8)
    assert function(X, copy=False, **params) is X
    assert_close(X, want)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_normalize_returns_its_divisors(norm, axis):
    X = skewed(dtype=np.float32) - 1
    X[2] = 0
    want, norms = preprocessing.normalize(X, norm, axis=axis, return_norm=True)
    assert_close(gs.normalize(X, norm, axis=axis), want)
    assert_close(
        gs.normalize(scipy.sparse.csr_array(X), norm, axis=axis, return_norm=True)[1], norms, 2e-6
    )
    _, divisors = gs.normalize(X, norm, axis=axis, copy=False, return_norm=True)
    assert divisors.dtype == np.float32
    assert_close(X, want)
    assert_close(divisors, norms)


@pytest.mark.filterwarnings("error")
def test_normalize_takes_a_frame():
    Z, norms = gs.normalize(pd.DataFrame({"a": [3], "b": [4.0]}), return_norm=True)
    assert_close([*Z[0], *norms], [0.6, 0.8, 5])


def test_divisors_stay_on_the_gpu(cupy):
    _, norms = gs.normalize(cupy.asarray([[3.0, 4.0]]), return_norm=True)
    assert isinstance(norms, cupy.ndarray)
    assert_close(norms, [5])


@pytest.mark.parametrize(
    ("X", "params", "message"),
    [
        (skewed(), {"axis": 2}, "'axis' parameter"),
        (skewed(), {"axis": 1, "channel_axis": 0}, "channel_axis"),
        (np.ones(3), {"axis": 1}, "Reshape your data"),
    ],
)
def test_an_axis_that_makes_no_sense_is_refused(X, params, message):
    with pytest.raises(ValueError, match=message):
        gs.scale(X, **params)


def test_errors_along_the_other_axis_name_the_row():
    X = skewed()
    X[7, 2] = np.inf
    with pytest.raises(ValueError, match="infinity in row 7"):
        gs.scale(X, axis=1)
    with pytest.raises(ValueError, match="infinity in row 7"):
        gs.normalize(X, axis=0)


@pytest.mark.parametrize("X", [np.ones((2, 3, 4)), np.ones((2, 3, 4)).tolist()])
def test_another_axis_of_images_points_to_channel_axis(X):
    with pytest.raises(ValueError, match="X is 3-D.*channel_axis"):
        gs.scale(X, axis=1)


@pytest.mark.parametrize(("function", "kind", "params"), CALLS[1:])
def test_rows_follow_the_configured_output(function, kind, params):
    X = pd.DataFrame(skewed(), range(100, 140), list("abc"))
    params = params | ({"n_quantiles": 3} if "n_quantiles" in params else {})
    want = pd.DataFrame(function(X, axis=1, **params), X.index, X.columns)
    with config_context(transform_output="pandas"):
        pd.testing.assert_frame_equal(function(X, axis=1, **params), want)
        assert list(function(X.to_numpy(), axis=1, **params)) == ["x0", "x1", "x2"]
        assert type(gs.scale(X, axis=1)) is np.ndarray


def test_help_has_the_shared_entries():
    for name in gs.__all__:
        assert "{shared_" not in (text := getattr(gs, name).__doc__)
        assert "{data_" not in text
    assert "channel_axis : int" in gs.MADScaler.__doc__
    assert "0 scales each column" in gs.mad_scale.__doc__
