import copy

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing as sk
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import gpuscale as gs
from tests.io.samples import public_attributes

X = np.random.default_rng(0).lognormal(size=(200, 3)) + np.array([0, 5, 0])
SCALERS = [
    sk.MinMaxScaler((-1, 3), clip=True),
    sk.MaxAbsScaler(),
    sk.StandardScaler(),
    sk.StandardScaler(with_mean=False, with_std=False),
    sk.RobustScaler(quantile_range=(10, 90), unit_variance=True),
    sk.RobustScaler(with_centering=False),
    sk.Normalizer("l1"),
    sk.PowerTransformer(),
    sk.PowerTransformer("box-cox"),
    sk.PowerTransformer(standardize=False),
    sk.QuantileTransformer(n_quantiles=30, output_distribution="normal"),
]


@pytest.mark.parametrize("original", SCALERS, ids=repr)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_gives_what_sklearn_gives(original, dtype, tmp_path):
    data = X if getattr(original, "method", "") == "box-cox" else X - [0, 0, 2]
    original = clone(original).fit(data[:100].astype(dtype))
    scaler = gs.from_sklearn(original)
    assert original.get_params().items() <= scaler.get_params().items()
    for name, value in public_attributes(original).items():
        assert_array_equal(getattr(scaler, name), value)
        assert not np.shares_memory(getattr(scaler, name), value) or np.ndim(value) == 0

    tolerance = 1e-9 if dtype == np.float64 else 1e-5
    Z = original.transform(data)
    assert_allclose(scaler.transform(data), Z, tolerance, tolerance)
    assert_allclose(scaler.transform(data.astype(np.float32)), Z, 1e-4, 1e-4)
    if hasattr(original, "inverse_transform"):
        back = original.inverse_transform(Z)
        assert_allclose(scaler.inverse_transform(Z), back, tolerance, tolerance)

    scaler.save(tmp_path / "scaler.json")
    assert_array_equal(gs.load(tmp_path / "scaler.json").transform(data), scaler.transform(data))


@pytest.mark.parametrize("original", SCALERS[:3], ids=repr)
def test_partial_fit_continues(original):
    holes = np.where(X > 8, np.nan, X)
    original = clone(original).fit(holes[:50])
    before = copy.deepcopy(public_attributes(original))
    scaler = gs.from_sklearn(original).partial_fit(holes[50:])
    assert_allclose(scaler.transform(X), clone(original).fit(holes).transform(X), atol=1e-12)
    np.testing.assert_equal(public_attributes(original), before)


def test_names_output_and_routing_carry_over():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    with sklearn.config_context(enable_metadata_routing=True):
        original = sk.StandardScaler().set_output(transform="pandas")
        scaler = gs.from_sklearn(original.set_fit_request(sample_weight=True).fit(frame))
        assert scaler.get_metadata_routing().consumes("fit", ["sample_weight"])
    pd.testing.assert_frame_equal(scaler.transform(frame), original.transform(frame))


class Custom(sk.StandardScaler):
    pass


def test_refusals():
    with pytest.raises(NotFittedError):
        gs.from_sklearn(sk.StandardScaler())
    for other in (sk.Binarizer().fit(X), Custom().fit(X), gs.StandardScaler().fit(X), None):
        with pytest.raises(TypeError, match="from_sklearn takes"):
            gs.from_sklearn(other)


@pytest.mark.parametrize("original", SCALERS, ids=repr)
def test_pickles_of_old_releases_lack_later_attributes(original, tmp_path):
    original = clone(original).fit(X)
    old = copy.deepcopy(original)
    for name in ("clip", "unit_variance", "n_features_in_", "n_quantiles_"):
        if name.endswith("_") or not getattr(old, name, True):
            vars(old).pop(name, None)
    for name, value in vars(old).items():
        if type(value) in (bool, tuple):
            setattr(old, name, int(value) if type(value) is bool else list(value))
    if getattr(old, "mean_", 0) is None:
        with pytest.raises(ValueError, match="no statistics or width"):
            gs.from_sklearn(old)
        return
    scaler = gs.from_sklearn(old)
    assert_allclose(scaler.transform(X), original.transform(X), 1e-9, 1e-9)
    assert public_attributes(original).keys() - public_attributes(scaler).keys() <= (
        {"n_features_in_"} if isinstance(original, sk.Normalizer) else set()
    )
    scaler.save(tmp_path / "scaler.json")
    assert repr(gs.load(tmp_path / "scaler.json")) == repr(clone(scaler))
