"""Input whose columns, rows or weights could be taken for others."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import sklearn
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

import gpuscale as gs
from tests.scalers.oracles import assert_close, skewed

pd = pytest.importorskip("pandas")
X = skewed(features=3) * [1, 10, 100]
NUMBERED, NAMED = pd.DataFrame(X), pd.DataFrame(X, columns=list("abc"))


def test_numbered_columns_in_another_order_are_refused():
    scaler, moved = (
        pickle.loads(pickle.dumps(gs.StandardScaler().fit(NUMBERED))),
        NUMBERED[[2, 1, 0]],
    )
    for method in scaler.transform, scaler.inverse_transform, scaler.partial_fit:
        with pytest.raises(ValueError, match="same order"):
            method(moved)
    with pytest.raises(ValueError, match="same order"):
        gs.StandardScaler().fit_batches([NUMBERED, moved])
    assert_close(scaler.select([2, 1, 0]).transform(moved), scaler.transform(X)[:, ::-1], 0)
    assert_close(scaler.transform(NUMBERED.set_axis([4, 5, 6], axis=1)), scaler.transform(X), 0)
    assert_close(scaler.fit(X[:, ::-1]).transform(moved), gs.scale(X[:, ::-1]), 1e-12)


@pytest.mark.parametrize("bands", [[1, 2, 3], [1000.0, 850.0, 500.0]])
def test_numbered_bands_in_another_order_are_refused(bands, tmp_path):
    image = pytest.importorskip("xarray").DataArray(X, {"band": bands}, ("pixel", "band"))
    gs.MinMaxScaler(channel_axis="band").fit(image).save(tmp_path / "bands.json")
    scaler = gs.load(tmp_path / "bands.json")
    assert_close(scaler.transform(image.T).values.T, gs.minmax_scale(X), 1e-12)
    with pytest.raises(ValueError, match="same order"):
        scaler.transform(image.sel(band=bands[::-1]))


def test_a_row_of_a_frame_is_no_batch():
    rows = [row for _, row in NAMED.iterrows()]
    with pytest.raises(ValueError, match="Reshape"):
        gs.StandardScaler().partial_fit(rows[0])
    with pytest.raises(ValueError, match="Reshape"):
        gs.StandardScaler().fit_batches(rows)
    column = NAMED.rename(index=str).a
    assert_close(gs.StandardScaler().partial_fit(column).mean_, [X[:, 0].mean()], 1e-12)
    labelled = pytest.importorskip("xarray").DataArray(NAMED)
    with pytest.raises(ValueError, match="Reshape"):
        gs.StandardScaler().partial_fit(labelled[0])
    assert gs.StandardScaler().partial_fit(labelled[:, 0]).n_samples_seen_ == len(X)


def test_a_position_is_refused_where_two_orders_could_be_meant():
    scaler = gs.StandardScaler(columns=["c", "a"]).fit(NAMED)
    for position in [0], 1, slice(1), ["a", 0]:
        with pytest.raises(ValueError, match="by name"):
            scaler.select(position)
    assert scaler.select("a").mean_ == scaler.mean_[1]
    assert gs.StandardScaler(columns=["a", "c"]).fit(NAMED).select([1]).columns == ["c"]


def test_a_number_that_labels_one_feature_and_counts_to_another():
    scaler = gs.StandardScaler().fit(NUMBERED.set_axis([1, 2, 3], axis=1))
    with pytest.raises(ValueError, match="name of one feature and the position of another"):
        scaler.select([1])
    assert scaler.select([3]).mean_ == scaler.select(slice(2, 3)).mean_ == scaler.mean_[2]


def test_a_row_of_the_fitted_frame_is_not_its_one_scaled_column():
    scaler = gs.StandardScaler(columns=["b"]).fit(NAMED)
    for method in scaler.transform, scaler.inverse_transform:
        with pytest.raises(ValueError, match="Reshape"):
            method(NAMED.iloc[0])
    assert_close(scaler.inverse_transform(scaler.transform(NAMED).b[:3]), X[:3, 1], 1e-12)


def test_statistics_assigned_as_a_series_in_another_order():
    scaler = gs.StandardScaler().fit(NAMED)
    scaler.mean_ = NAMED.median()[::-1]
    with pytest.raises(ValueError, match="mean_ is labelled"):
        scaler.transform(NAMED)
    scaler.mean_ = NAMED.median()
    assert_close(scaler.transform(NAMED), (X - np.median(X, 0)) / X.std(0), 1e-12)


def test_columns_cannot_be_reordered_after_the_fit():
    scaler = gs.StandardScaler(columns=["b", "a"]).fit(NAMED).set_params(columns=["a", "b"])
    with pytest.raises(ValueError, match="fit again"):
        scaler.transform(X)
    assert_close(scaler.fit_transform(NAMED).a, gs.scale(X[:, 0]), 1e-12)


def test_the_names_out_follow_the_output():
    scaler = gs.StandardScaler(columns=["b"]).fit(NAMED)
    assert list(scaler.get_feature_names_out(list("cab"))) == list("abc")


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_of_a_mapping_with_tensors_and_a_constant(library):
    pytest.importorskip(library)
    batch = {"a": pytest.importorskip("torch").tensor([1.0, 4.0]), "split": "train"}
    frame = gs.MaxAbsScaler(columns=["a"]).set_output(transform=library).fit_transform(batch)
    assert (list(frame["a"]), list(frame["split"])) == ([0.25, 1], ["train"] * 2)


def test_fit_batches_does_not_send_an_anndata_on_to_fit():
    cells = SimpleNamespace(X=X, obs=None, shape=X.shape)
    with pytest.raises(TypeError, match="AnnData's matrix"):
        gs.StandardScaler().fit_batches(cells)


def test_compare_names_the_bands_of_an_image():
    image = pytest.importorskip("xarray").DataArray(NAMED)
    assert str(gs.compare(image)) == str(gs.compare(NAMED))


def test_a_scaled_table_drops_sparks_note_of_its_types():
    notes = {b"org.apache.spark.sql.parquet.row.metadata": b"long", b"source": b"till"}
    table = pytest.importorskip("pyarrow").table({"a": [1, 2]}, metadata=notes)
    scaled = gs.MaxAbsScaler(columns=["a"]).fit_transform(table)
    assert scaled.schema.metadata == {b"source": b"till"}


@pytest.mark.filterwarnings("error")
def test_functions_on_a_lazy_frame():
    frame = pytest.importorskip("polars").LazyFrame(X)
    assert_close(gs.normalize(frame).collect().to_numpy(), gs.normalize(X), 1e-12)
    with pytest.raises(TypeError, match="lazy frame.*another axis"):
        gs.scale(frame, axis=1)


def test_weights_routed_to_a_model_pass_a_quantile_step_by():
    step, weights = gs.QuantileTransformer(n_quantiles=5), np.arange(len(X))
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_pipeline(step, Ridge().set_fit_request(sample_weight=True))
        plain = model.fit(X, X[:, 0], sample_weight=weights)[0].quantiles_
        step.set_fit_request(sample_weight=True)
        weighted = model.fit(X, X[:, 0], sample_weight=weights)[0].quantiles_
    assert_close(plain, np.quantile(X, step.references_, axis=0), 1e-12)
    assert_close(weighted, step.fit(X, sample_weight=weights).quantiles_, 0)
