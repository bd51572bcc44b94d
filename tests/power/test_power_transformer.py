import numpy as np
import pytest
from sklearn import preprocessing

from gpuscale import PowerTransformer
from tests.power.oracle import Column, mp

METHODS = ["yeo-johnson", "box-cox"]
X = np.random.default_rng(0).gamma([1, 3], size=(40, 2))


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("lambdas", [0, 2, 1e-12, [0.5, -3], [40, -40]])
@pytest.mark.parametrize("method", METHODS)
def test_given_lambdas_are_used_as_they_are(method, lambdas, standardize, device):
    data = X - (method == "yeo-johnson")
    scaler = PowerTransformer(method, lambdas=lambdas, standardize=standardize, device=device)
    Z = scaler.fit_transform(data)
    np.testing.assert_array_equal(scaler.lambdas_, np.broadcast_to(lambdas, 2))
    for x, z, lam in zip(data.T, Z.T, scaler.lambdas_, strict=True):
        want = Column(x, method).transformed(lam, standardize)
        np.testing.assert_allclose(z, want, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_assigned_lambdas_act_as_in_scikit_learn(method, standardize):
    data = X - [0, 2 * (method == "yeo-johnson")]
    ours = PowerTransformer(method, standardize=standardize).fit(data)
    theirs = preprocessing.PowerTransformer(method, standardize=standardize).fit(data)
    ours.transform(data)
    for scaler in (ours, theirs):
        scaler.lambdas_[0] = 0
    np.testing.assert_allclose(ours.transform(data), theirs.transform(data), atol=1e-5)
    ours.lambdas_ = theirs.lambdas_ = np.array([1.5, 2])
    np.testing.assert_allclose(ours.transform(data), theirs.transform(data), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(ours.inverse_transform(ours.transform(data)), data)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_side_that_the_fit_never_saw(sign, device):
    new = -sign * X
    ours = PowerTransformer(device=device).fit(sign * X)
    want = preprocessing.PowerTransformer().fit(sign * X).transform(new)
    np.testing.assert_allclose(ours.transform(new), want, rtol=1e-5)
    np.testing.assert_allclose(ours.inverse_transform(ours.transform(new)), new)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.filterwarnings("ignore:Some finite values of X overflow")
def test_order_is_kept_far_from_a_steep_fit(sign, device):
    years = 1990 + sign * np.array([90, 35, 19, 11, 7, 4, 2, 1]) / 3
    z = PowerTransformer(device=device).fit(years).transform(np.array([-9.0, -1, 0, 1, 1990, 9999]))
    assert (z[:-1] <= z[1:]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_zero_beside_large_values_comes_back(dtype, device):
    x = np.append(0, 1e9 * np.random.default_rng(1).beta(2, 2, 500)).astype(dtype)
    scaler = PowerTransformer(device=device)
    back = scaler.inverse_transform(scaler.fit_transform(x))
    np.testing.assert_allclose(back, x, atol=1e-5 * x.max())


@pytest.mark.parametrize("method", METHODS)
def test_constant_and_empty_columns(method, device):
    noise = np.resize([0.7, np.nextafter(0.7, 1)], 40)
    data = np.column_stack([np.full(40, 2.7), noise, np.full(40, np.nan), X[:, 0]])
    scaler = PowerTransformer(method, device=device)
    Z = scaler.fit_transform(data)
    np.testing.assert_array_equal(scaler.lambdas_[:3], 1)
    np.testing.assert_allclose(Z[:, :3], [[0, 0, np.nan]] * 40, atol=1e-15)
    np.testing.assert_allclose(Z[:, 3], PowerTransformer(method).fit_transform(X[:, 0]), atol=1e-7)
    np.testing.assert_allclose(scaler.transform(data + 1)[:, :2], 1)
    np.testing.assert_allclose(scaler.inverse_transform(Z), data)


@pytest.mark.parametrize("minimum", [0, -2.5, -1e20])
def test_auto_offset_lifts_the_minimum_to_one(minimum, device):
    x = minimum + max(1, -minimum) * (X[:, 1] - X[:, 1].min())
    data = np.column_stack([x, X[:, 0]])
    scaler = PowerTransformer("box-cox", offset="auto", standardize=False, device=device)
    assert scaler.fit_transform(data)[x.argmin(), 0] == 0
    np.testing.assert_array_equal(scaler.offset_, [1 - minimum, 0])
    Z = scaler.set_params(standardize=True).fit_transform(data)
    column = Column(x, "box-cox", offset=1 - mp.mpf(minimum))
    assert column.peaks_within(scaler.lambdas_[0], 1e-7)
    np.testing.assert_allclose(Z[:, 0], column.transformed(scaler.lambdas_[0]), atol=1e-8)


def test_an_offset_is_a_shift_whether_given_or_assigned():
    plain = PowerTransformer("box-cox").fit(X + 3)
    want = plain.transform(X + 3)
    np.testing.assert_allclose(PowerTransformer("box-cox", offset=3).fit_transform(X), want)
    plain.offset_ = 3
    np.testing.assert_allclose(plain.transform(X), want)


@pytest.mark.parametrize(
    ("parameters", "data", "message"),
    [
        ({"method": "box-cox"}, X * [1, 0], "column 1.*strictly positive"),
        ({"method": "box-cox", "offset": -9}, X, "strictly positive"),
        ({"method": "box-cox", "offset": "auto"}, [[-1e308], [1e308]], "overflows"),
        ({"method": "box-cox", "offset": np.nan}, X, "'offset' parameter"),
        ({"offset": 2}, X, "box-cox' only"),
        ({"lambdas": [1, 2, 3]}, X, "3 entries, but X has 2"),
        ({"lambdas": [1]}, X, "1 entries, but X has 2"),
        ({"lambdas": [1, np.nan]}, X, "finite"),
        ({"lambdas": [[1, 2]]}, X, "one for each feature"),
        ({"lambdas": 1e300}, X, "nearer to 1"),
    ],
)
def test_a_refused_fit_keeps_the_earlier_one(parameters, data, message):
    scaler = PowerTransformer().fit(X)
    earlier = scaler.lambdas_
    with pytest.raises(ValueError, match=message):
        scaler.set_params(**parameters).fit(data)
    assert scaler.lambdas_ is earlier


def test_standardising_needs_a_fit_that_did():
    scaler = PowerTransformer(standardize=False).fit(X).set_params(standardize=True)
    with pytest.raises(ValueError, match="fit again"):
        scaler.transform(X)
