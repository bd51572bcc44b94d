"""Any shape, strides and dtype give the result of the plain matrix."""

import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import gpuscale as gs
from tests.scalers.oracles import COLUMNWISE, EVERY, assert_close, make, skewed, truth

VIEWS = {
    "gaps": lambda X: X[::2, 1::2],
    "reversed": lambda X: X[::-1, ::-1],
    "one column": lambda X: X[:, 2:3],
    "column-major": lambda X: X.copy(order="F"),
    "column-major with gaps": lambda X: X.copy(order="F")[::3],
}


@pytest.fixture
def place(device, request):
    """Puts a host array where the device's own data lives."""
    return np.array if device == "cpu" else request.getfixturevalue("cupy").array


def by_channel(X, axis):
    return np.moveaxis(X, axis, -1).reshape(-1, X.shape[axis])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", [gs.StandardScaler, gs.RobustScaler])
def test_strided_views_in_and_out_of_place(kind, view, place):
    whole, rest = place(skewed(12, 6)), skewed(12, 6)
    X, want = VIEWS[view](whole), truth(kind, VIEWS[view](rest))
    assert_close(kind().fit_transform(X), want)
    assert kind(copy=False).fit_transform(X) is X
    assert_close(X, want)
    VIEWS[view](rest)[...] = want
    assert_close(whole, rest)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::3], ids=str)
def test_any_memory_order_is_kept(order, axis, place):
    host = skewed(120, 1).reshape(2, 3, 4, 5)
    X, host = place(host).transpose(order), host.transpose(order)
    scaler = gs.StandardScaler(channel_axis=axis)
    Z = scaler.fit_transform(X)
    assert (type(Z), Z.shape, Z.strides) == (type(X), X.shape, X.strides)
    assert_close(by_channel(Z, axis), truth(gs.StandardScaler, by_channel(host, axis)))
    assert_close(scaler.inverse_transform(Z), host)


@pytest.mark.parametrize("kind", EVERY)
def test_cropped_images_in_place(kind):
    images = skewed(144, 1).reshape(2, 3, 4, 6)
    X = images[:, :, 1:-1, 1:-1]
    want, border = make(kind).fit_transform(by_channel(X, 1)), images[..., 0].copy()
    assert make(kind, channel_axis=1, copy=False).fit_transform(X) is X
    assert_close(by_channel(X, 1), want, 1e-8)
    assert (images[..., 0] == border).all()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_images_are_not_copied(order):
    X = np.ones((64, 32, 64, 64), np.float32).transpose(order)
    tracemalloc.start()
    gs.MaxAbsScaler(channel_axis=1, copy=False, device="cpu").fit_transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2


@pytest.mark.parametrize("order", "CF")
def test_weights_go_with_the_first_axis(order, place):
    X, weights = skewed(24, 1).reshape(4, 2, 3), np.array([2, 0, 1, 3])
    scaler = gs.StandardScaler(channel_axis=1).fit(place(X, order=order), None, place(weights))
    assert_close(scaler.scale_, X.repeat(weights, axis=0).std(axis=(0, 2)))


@pytest.mark.parametrize("kind", COLUMNWISE)
def test_a_target_scales_and_inverts_as_one_feature(kind, place):
    y, scaler = skewed(features=1), make(kind)
    z = scaler.fit_transform(place(y[:, 0]))
    assert z.shape == (40,)
    assert_close(z, scaler.transform(place(y)).tolist())
    assert_close(scaler.inverse_transform(z), y, 1e-8)


@pytest.mark.parametrize(
    ("given", "returned"),
    [
        *[(dtype, dtype) for dtype in (ml_dtypes.bfloat16, "f2", "f4", "f8")],
        *[(dtype, "f8") for dtype in (bool, "u1", ">i4", ">f8", np.longdouble, object, "U30")],
        (">f4", "f4"),
    ],
)
def test_dtypes(given, returned):
    X = (skewed() * 3).astype(int).astype(given)
    scaler = gs.StandardScaler()
    Z = scaler.fit_transform(X)
    assert (Z.dtype, scaler.mean_.dtype) == (np.dtype(returned), np.float64)
    assert_close(Z, truth(gs.StandardScaler, X.astype(np.float64)))


@pytest.mark.parametrize("kind", EVERY)
def test_what_cannot_be_overwritten_is_copied(kind, device):
    values = np.ceil(skewed() * 9)
    locked = values.copy()
    locked.flags.writeable = False
    for X in locked, values.astype(">f8"), values.tolist():
        Z = make(kind, copy=False, device=device).fit_transform(X)
        assert_close(Z, make(kind).fit_transform(values), 1e-8)
        assert (values == X).all()


def test_a_broadcast_array_is_not_overwritten(cupy):
    X = cupy.broadcast_to(cupy.asarray([2.0, 4.0]), (3, 2))
    assert_close(gs.MaxAbsScaler(copy=False).fit_transform(X), np.ones((3, 2)))
    assert X[0].tolist() == [2, 4]


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_masked_values_are_missing_and_stay_masked(dtype):
    X = np.ma.masked_equal(np.array([[1, -999], [-999, 4], [3, 8], [9, 6]], dtype), -999)
    Z = gs.MinMaxScaler(copy=False).fit_transform(X)
    assert Z.tolist() == [[0, None], [None, 0], [0.25, 1], [1, 0.5]]
    assert not np.shares_memory(Z.mask, X.mask)
    assert X.data[0].tolist() == [1, -999]


def test_masked_infinity_is_no_error():
    assert gs.MaxAbsScaler().fit(np.ma.masked_invalid([2.0, np.inf])).scale_ == 2


def test_a_sliding_window_is_not_scaled_in_place():
    series = np.arange(6.0)
    windows = np.lib.stride_tricks.sliding_window_view(series, 3, writeable=True)
    assert_close(gs.minmax_scale(windows, copy=False), np.arange(4).repeat(3) / 3)
    assert series.tolist() == list(range(6))
