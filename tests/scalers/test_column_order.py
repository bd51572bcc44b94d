"""Which column is which, after a fit with `columns=`."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.compose import make_column_selector
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline, make_union

import gpuscale as gs
from tests.scalers.oracles import COLUMNWISE, EVERY, assert_close, make, skewed

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")


@pytest.fixture
def frame():
    return pd.DataFrame(skewed(features=4) * [1, 10, 100, 1000], columns=list("abcd"))


@pytest.mark.parametrize("kind", EVERY)
def test_an_array_as_wide_as_the_frame_is_read_in_its_order(kind, frame, device):
    scaler = make(kind, columns=["d", "b"], device=device).fit(frame)
    want, X = scaler.transform(frame).to_numpy(), frame.to_numpy(copy=True)
    assert_close(want[:, [3, 1]], make(kind).fit_transform(X[:, [3, 1]]), 1e-8)
    assert_close(scaler.transform(X), want)
    assert_close(scaler.transform(np.ascontiguousarray(X).tolist()), want)
    if kind in COLUMNWISE:
        assert_close(scaler.inverse_transform(want), X, 1e-8)
    assert scaler.transform(X, copy=False) is X
    assert_close(X, want)


def test_other_containers_as_wide_as_the_frame(frame):
    scaler = gs.MaxAbsScaler(columns=["d", "b"]).fit(frame)
    want, X = scaler.transform(frame).to_numpy(), frame.to_numpy(copy=True)
    Z = scaler.transform(scipy.sparse.csr_array(X))
    assert Z.format == "csr"
    assert_close(Z.toarray(), want)
    assert_close(scaler.transform(np.ma.masked_array(X)).filled(), want)
    torch = pytest.importorskip("torch")
    assert_close(scaler.transform(torch.tensor(X)).numpy(), want)
    x = torch.tensor(X, requires_grad=True)
    scaler.transform(x).sum().backward()
    assert_close(x.grad[0].numpy(), [1, 1 / scaler.scale_[1], 1, 1 / scaler.scale_[0]])


def test_a_gpu_array_as_wide_as_the_frame(frame, cupy):
    scaler = gs.StandardScaler(columns=["d", "b"]).fit(frame)
    assert_close(scaler.transform(cupy.asarray(frame.to_numpy())), scaler.transform(frame))


def test_text_passes_through_an_array_of_objects():
    people = pd.DataFrame({"id": ["007", "x"], "age": [20, 60], "pay": [1.0, 4.0]})
    scaler = gs.MaxAbsScaler(columns=["pay"]).fit(people)
    for X in people.to_numpy(), people.to_numpy().tolist():
        assert scaler.transform(X).tolist() == [["007", 20, 0.25], ["x", 60, 1.0]]


def test_errors_name_the_feature_and_ignore_what_passes_through(frame):
    scaler, X = gs.StandardScaler(columns=["d", "b"]).fit(frame), frame.to_numpy(copy=True)
    X[0, 0] = np.inf
    assert scaler.transform(X)[0, 0] == np.inf
    X[0, 3] = np.inf
    before = X.copy()
    with pytest.raises(ValueError, match="infinity in column 'd'"):
        scaler.transform(X, copy=False)
    np.testing.assert_array_equal(X, before)


@pytest.mark.parametrize("columns", [["d", "b"], ["b", "a", "c", "d"]])
def test_an_array_with_two_readings_is_refused(frame, columns):
    scaler, X = gs.StandardScaler(columns=columns).fit(frame), frame[columns].to_numpy()
    for method in scaler.transform, scaler.inverse_transform, scaler.partial_fit:
        with pytest.raises(ValueError, match="cannot tell whether.*Pass a frame"):
            method(X)


def test_numbers_as_names_follow_the_same_rule():
    frame = pd.DataFrame(skewed(features=2))
    with pytest.raises(ValueError, match="cannot tell whether"):
        gs.StandardScaler(columns=[1, 0]).fit(frame).transform(skewed(features=2))


def test_the_scaled_columns_alone_are_taken_where_both_orders_agree(frame):
    scaler = gs.StandardScaler(columns=["b", "d"]).set_output(transform="pandas").fit(frame)
    want = scaler.transform(frame)
    pd.testing.assert_frame_equal(scaler.transform(frame[["b", "d"]].to_numpy()), want[["b", "d"]])
    pd.testing.assert_frame_equal(scaler.transform(frame.to_numpy()), want)
    with pytest.raises(ValueError, match="expecting 2 features as input, or all 4 columns"):
        scaler.transform(np.ones((2, 3)))


def test_partial_fit_reads_a_wide_array_as_transform_does(frame):
    scaler = gs.StandardScaler(columns=["d", "b"]).partial_fit(frame[:10])
    assert_close(scaler.partial_fit(frame[10:].to_numpy()).mean_, frame[["d", "b"]].mean())


def test_a_pipeline_inverts_through_an_array(frame):
    model = make_pipeline(gs.StandardScaler(columns=["d", "b"]), PCA()).fit(frame)
    assert_close(model.inverse_transform(model.transform(frame)), frame, 1e-9)


def test_a_reordered_frame_comes_back_in_the_fitted_order(frame):
    union = make_union(gs.MinMaxScaler(columns=["b"]))
    model = make_pipeline(union, LinearRegression()).fit(frame, frame.a)
    assert_close(model.predict(frame[list("dbac")]), frame.a, 1e-9)


@pytest.mark.parametrize(
    "selector",
    [
        make_column_selector(dtype_include="number"),
        make_column_selector("age|pay"),
        lambda X: [False, True, True],
        lambda X: np.array([1, 2]),
    ],
)
@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow", "dict"])
def test_a_selector_is_resolved_in_the_fit(selector, library):
    def build(**columns):
        if library == "dict":
            return columns
        module = pytest.importorskip(library)
        return (module.table if library == "pyarrow" else module.DataFrame)(columns)

    scaler = gs.MaxAbsScaler(columns=selector)
    scaler.fit(build(name=["a", "b"], age=[20, 40], pay=[1.0, 4.0]))
    assert scaler.columns is selector
    assert scaler.feature_names_in_.tolist() == ["age", "pay"]
    Z = scaler.transform(build(name=[7], age=[10], pay=[1.0]))
    assert [np.asarray(Z[name]).item() for name in ("name", "age", "pay")] == [7, 0.25, 0.25]


def test_a_selector_is_resolved_again_in_a_refit_and_its_picks_are_kept(frame, tmp_path):
    scaler = gs.StandardScaler(columns=make_column_selector("[ab]")).fit(frame)
    scaler.save(tmp_path / "scaler.json")
    for copy in pickle.loads(pickle.dumps(scaler)), gs.load(tmp_path / "scaler.json"):
        pd.testing.assert_frame_equal(copy.transform(frame), scaler.transform(frame))
    assert scaler.fit(frame[["b", "c"]]).feature_names_in_.tolist() == ["b"]
    assert clone(scaler).fit_batches([frame[:9], frame[9:]]).transform(frame).c.equals(frame.c)


@pytest.mark.parametrize(
    ("picked", "message"), [([], "picked none"), ("a", "list of names"), (["z"], "lacks")]
)
def test_a_selector_must_pick_columns(frame, picked, message):
    with pytest.raises(ValueError, match=message):
        gs.StandardScaler(columns=lambda X: picked).fit(frame)
    with pytest.raises(ValueError, match="needs X to be a frame"):
        gs.StandardScaler(columns=lambda X: picked).fit(frame.to_numpy())


@pytest.mark.parametrize("kind", COLUMNWISE)
@pytest.mark.parametrize("shape", [(24,), (4, 6), (2, 3, 4)])
def test_one_feature_inverts_any_shape(kind, shape, device):
    y = skewed(features=1)
    scaler = make(kind, device=device).fit(y)
    want, Z = y[:24].reshape(shape), scaler.transform(y[:24]).reshape(shape)
    assert_close(scaler.inverse_transform(Z), want, 1e-8)
    assert_close(scaler.inverse_transform(Z.T), want.T, 1e-8)
    gapped = np.repeat(Z, 2, axis=0)[::2]
    assert scaler.inverse_transform(gapped, copy=False) is gapped
    assert_close(gapped, want, 1e-8)
    if len(shape) == 2:
        assert_close(scaler.inverse_transform(pd.DataFrame(Z)), want, 1e-8)
        with pytest.raises(ValueError, match="expecting 1 features"):
            scaler.transform(want)


def test_one_named_column_does_not_invert_another_frame(frame):
    with pytest.raises(ValueError, match="feature names should match"):
        gs.StandardScaler().fit(frame[["a"]]).inverse_transform(frame)
    with pytest.raises(ValueError, match="or all 4 columns"):
        gs.StandardScaler(columns=["a"]).fit(frame).inverse_transform(np.ones((2, 3)))


@pytest.mark.parametrize("kind", [gs.StandardScaler, gs.MinMaxScaler, gs.MaxAbsScaler])
def test_partial_fit_takes_a_series_but_no_bare_vector(kind, frame):
    for row in frame.to_numpy()[0], frame.to_numpy()[0].tolist():
        with pytest.raises(ValueError, match="Reshape your data"):
            kind().partial_fit(row)
    scaler = kind().partial_fit(frame.b[:9]).partial_fit(frame.b[9:])
    assert_close(scaler.scale_, kind().fit(frame.b).scale_)


@pytest.mark.parametrize(
    "dtypes", [{}, {"b": "float32"}, {"b": "int64"}, {"c": "int64"}, {"b": "Float64"}]
)
@pytest.mark.parametrize("columns", ["abcd", "dcba", "badc", "db", "dcb", "bcd"])
@pytest.mark.parametrize("given", ["abcd", "cadb"])
def test_the_frame_that_comes_back_converts_to_an_array_in_its_order(frame, dtypes, columns, given):
    frame = frame.astype(dtypes)
    Z = gs.MaxAbsScaler(columns=list(columns)).fit(frame).transform(frame[list(given)])
    want = [frame[name] / (frame[name].max() if name in columns else 1) for name in "abcd"]
    assert list(Z) == list("abcd")
    want = np.array(want, float).T
    assert_close(Z.to_numpy(float), want, 1e-6)
    assert_close(Z.drop(columns="a").to_numpy(float), want[:, 1:], 1e-6)
    assert_close(Z.iloc[:, 1:].to_numpy(float), want[:, 1:], 1e-6)
    del Z["a"]
    assert_close(Z.to_numpy(float), want[:, 1:], 1e-6)
