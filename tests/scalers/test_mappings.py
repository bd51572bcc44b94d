"""Mappings of names to columns, and xarray."""

import json
from collections import UserDict

import numpy as np
import pytest

import gpuscale as gs
from tests.scalers.oracles import EVERY, assert_close, make, skewed

BATCH = {
    "text": ["a", None, "c"],
    "age": [20, None, 40],
    "pay": [1.0, 2.0, 4.0],
    "ids": [[1], [], []],
}


@pytest.fixture
def scaler():
    return gs.MaxAbsScaler(columns=["pay", "age"]).fit(BATCH)


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_a_batch_comes_back_as_a_dict(scaler, kind):
    Z = scaler.transform(kind(BATCH))
    assert type(Z) is dict
    assert list(Z.items()) == list((BATCH | {"age": [0.5, None, 1], "pay": [0.25, 0.5, 1]}).items())
    assert scaler.inverse_transform(Z) == BATCH


def test_a_json_record_stays_one(scaler):
    record = json.loads('{"pay": 3, "age": null, "text": "7", "more": {"x": [1, 2]}}')
    assert json.dumps(scaler.transform(record)) == (
        '{"text": "7", "age": null, "pay": 0.75, "more": {"x": [1, 2]}}'
    )
    assert record["pay"] == 3


@pytest.mark.parametrize("kind", EVERY)
def test_without_columns_a_mapping_gives_an_array(kind):
    X = skewed()
    fitted = make(kind).fit(dict(zip("abc", X.T, strict=True)))
    assert fitted.feature_names_in_.tolist() == list("abc")
    record = dict(zip("abc", X[0].tolist(), strict=True))
    assert_close(fitted.transform(record), make(kind).fit_transform(X)[:1], 1e-8)


def test_each_column_keeps_its_kind(scaler):
    torch, pd = pytest.importorskip("torch"), pytest.importorskip("pandas")
    Z = scaler.transform({"age": torch.tensor([10, 20]), "pay": np.float32([1, 2])})
    torch.testing.assert_close(Z["age"], torch.tensor([0.25, 0.5]))
    np.testing.assert_array_equal(Z["pay"], np.float32([0.25, 0.5]), strict=True)
    age = pd.Series([10, None], [5, 3], "Int64", "age")
    pd.testing.assert_series_equal(scaler.transform({"age": age, "pay": [1, 2]})["age"], age / 40)
    with pytest.raises(TypeError, match="lose its graph"):
        scaler.transform({"age": torch.ones(1, requires_grad=True), "pay": [1]})


def test_gpu_columns_stay_there(scaler, cupy):
    Z = scaler.transform({"age": cupy.asarray([10.0]), "pay": cupy.asarray([2.0])})
    assert isinstance(Z["pay"], cupy.ndarray)
    assert_close(Z["pay"], [0.5])


def test_set_output_makes_a_frame_of_a_record(scaler):
    pytest.importorskip("pandas")
    Z = scaler.set_output(transform="pandas").transform({"age": 10, "pay": 2, "text": "x"})
    assert Z.to_dict("list") == {"text": ["x"], "age": [0.25], "pay": [0.5]}


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ({"x": np.ones((4, 3)), "y": np.ones(4)}, r"'x' has the shape \(4, 3\). Pass X\['x'\]"),
        ({"x": [1, 2], "y": [1]}, "not a mapping of names to columns"),
        ({"x": [1, 2], "y": 1}, "not a mapping of names to columns"),
        ({"x": {"low": 1}}, "list or a record.* in column 'x'"),
        ({"x": [[1, 2], [3]]}, "list or a record.* in column 'x'"),
        ({"x": np.array(["a"])}, "not real numbers.* in column 'x'"),
        ({"x": [2**60 + 1, 2**60 + 2]}, "cannot tell apart in column 'x'"),
        ({"x": [2**60 + 1, None, 2**60 + 2]}, "cannot tell apart in column 'x'"),
        ({"x": []}, "0 sample"),
        ({}, "0 sample"),
        ([{"x": 1}, {"x": 2}], "list of records"),
    ],
)
def test_what_is_no_mapping_of_columns(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.StandardScaler().fit(X)


@pytest.fixture
def image():
    xr = pytest.importorskip("xarray")
    coords = {"band": ["red", "green", "blue"], "x": np.arange(5) / 2}
    values = skewed(rows=20, dtype=np.float32).T.reshape(3, 4, 5)
    return xr.DataArray(values, coords, ("band", "y", "x"), "scene", {"crs": "EPSG:4326"})


@pytest.mark.parametrize("kind", EVERY)
def test_a_data_array_keeps_its_labels(kind, image):
    scaler = make(kind, channel_axis="band")
    Z = scaler.fit_transform(image)
    assert Z.identical(image.copy(data=make(kind, channel_axis=0).fit_transform(image.values)))
    turned = image.transpose("x", "y", "band")
    assert_close(scaler.transform(turned).transpose(*image.dims).values, Z.values)


def test_bands_in_another_order_are_refused(image):
    scaler = gs.StandardScaler(channel_axis="band").fit(image)
    with pytest.raises(ValueError, match="same order"):
        scaler.transform(image.sel(band=["blue", "green", "red"]))


def test_a_data_array_in_place_forgets_how_it_was_packed(image):
    image.encoding = {"dtype": "uint8"}
    assert gs.MinMaxScaler(channel_axis="band").fit_transform(image).encoding == {}
    assert image.encoding == {"dtype": "uint8"}
    assert gs.MinMaxScaler(channel_axis="band", copy=False).fit_transform(image) is image
    assert (image.min(), image.max(), image.encoding) == (0, 1, {})


def test_a_dask_backed_data_array_stays_lazy(image):
    dask = pytest.importorskip("dask")
    lazy = image.chunk({"y": 2, "band": 1})
    scaler = gs.RobustScaler(channel_axis="band").fit(lazy)
    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("computed")):
        Z = scaler.transform(lazy)
    assert Z.compute().identical(gs.RobustScaler(channel_axis="band").fit_transform(image))


def test_a_name_needs_its_dimension(image):
    for X, message in (image, "not among the dimensions"), (image.values, "only an xarray"):
        with pytest.raises(ValueError, match=message):
            gs.StandardScaler(channel_axis="time").fit(X)
    with pytest.raises(ValueError, match="expand_dims"):
        gs.StandardScaler(channel_axis="band").fit(image[:, 0, 0])
    with pytest.raises(TypeError, match="to_dataarray"):
        gs.StandardScaler().fit(image.to_dataset("band"))


def test_arrow_and_xarray_columns_keep_their_kind(scaler, image):
    pa = pytest.importorskip("pyarrow")
    Z = scaler.transform({"age": pa.array([10, None, 20]), "pay": image[:, 0, 0]})
    assert Z["age"].to_pylist() == [0.25, None, 0.5]
    assert Z["pay"].equals(image[:, 0, 0] / 4)


@pytest.mark.parametrize("kind", [gs.PowerTransformer, gs.QuantileTransformer])
def test_a_narrow_array_beside_a_list(kind):
    X = skewed(features=2, dtype=np.float32)
    batch = {"narrow": X[:, 0], "list": X[:, 1].tolist()}
    scaler = make(kind, columns=list(batch))
    back = scaler.inverse_transform(scaler.fit_transform(batch))
    assert_close(np.column_stack(list(back.values())), X, 1e-5)
