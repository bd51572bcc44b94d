"""A program written for scikit-learn's scalers keeps working."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.callback import FitCallback
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from sklearn.utils.validation import has_fit_parameter

import gpuscale as gs
from tests.scalers.oracles import EVERY, assert_close, make, skewed

SAME = [
    ("StandardScaler", {}),
    ("StandardScaler", {"with_mean": False}),
    ("StandardScaler", {"with_std": False}),
    ("StandardScaler", {"with_mean": False, "with_std": False}),
    ("MinMaxScaler", {}),
    ("MinMaxScaler", {"feature_range": (-3, 5), "clip": True}),
    ("MaxAbsScaler", {}),
    ("MaxAbsScaler", {"clip": True}),
    ("RobustScaler", {}),
    ("RobustScaler", {"quantile_range": (12.5, 90), "unit_variance": True}),
    ("RobustScaler", {"with_centering": False}),
    ("RobustScaler", {"with_scaling": False}),
    ("RobustScaler", {"with_centering": False, "with_scaling": False}),
    ("Normalizer", {"norm": "l1"}),
    ("QuantileTransformer", {"n_quantiles": 1}),
    ("QuantileTransformer", {"n_quantiles": 11}),
    ("QuantileTransformer", {"n_quantiles": 11, "subsample": 20, "random_state": 5}),
]
SHARED = [name for name in gs.__all__ if name in preprocessing.__all__]


def expected_failures(estimator):
    if not isinstance(estimator, gs.QuantileTransformer):
        return {}
    reasons = {"sparse": "As in scikit-learn, sparse input takes no weights."}
    if estimator.method == "linear":
        reasons["dense"] = "Weights change the definition of a quantile."
    return {f"check_sample_weight_equivalence_on_{kind}_data": why for kind, why in reasons.items()}


@pytest.mark.filterwarnings("ignore:n_quantiles")
@estimator_checks.parametrize_with_checks(
    [kind() for kind in EVERY]
    + [gs.StandardScaler(with_mean=False), gs.QuantileTransformer(method="averaged_inverted_cdf")],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:n_quantiles")
@pytest.mark.parametrize("kind", EVERY)
def test_estimator_checks_on_the_gpu(kind, cupy):
    scaler = kind(device="cuda")
    failures = expected_failures(scaler)
    estimator_checks.check_estimator(scaler, on_skip=None, expected_failed_checks=failures)


@pytest.mark.parametrize("kind", EVERY)
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_global_output_transform_pandas",
        "check_param_validation",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
def test_the_checks_that_scikit_learn_keeps_for_itself(kind, check):
    getattr(estimator_checks, check)(kind.__name__, make(kind))


@pytest.mark.parametrize("name", SHARED)
def test_parameters_keep_their_names_places_and_defaults(name):
    ours = inspect.signature(getattr(gs, name)).parameters
    for place, theirs in enumerate(
        inspect.signature(getattr(preprocessing, name)).parameters.values()
    ):
        assert ours[theirs.name].kind == theirs.kind
        assert theirs.kind is theirs.KEYWORD_ONLY or list(ours)[place] == theirs.name
        assert ours[theirs.name].default == (None if theirs.name == "subsample" else theirs.default)


@pytest.mark.parametrize(("name", "params"), SAME, ids=str)
def test_attributes_and_results_match_on_ordinary_data(name, params, device):
    X, new = skewed() - 1, skewed(seed=1) * 3 - 5
    if name != "Normalizer" and "subsample" not in params:
        X[3, 1] = np.nan
    if "subsample" in params and has_fit_parameter(
        preprocessing.QuantileTransformer, "sample_weight"
    ):
        pytest.skip("From 1.10 on, scikit-learn draws rows with replacement.")
    theirs = getattr(preprocessing, name)(**params).fit(X)
    ours = clone(gs.from_sklearn(theirs)).set_params(device=device).fit(X)
    assert not [method for method in dir(theirs) if method[0] != "_" and not hasattr(ours, method)]
    for attribute, want in vars(theirs).items():
        if attribute.endswith("_"):
            got = getattr(ours, attribute)
            assert np.shape(got) == np.shape(want)
            assert got is want or np.allclose(got, want, rtol=1e-12), attribute
    assert_close(ours.transform(new), theirs.transform(new))
    if name != "Normalizer":
        assert_close(ours.inverse_transform(new / 5), theirs.inverse_transform(new / 5))


@pytest.mark.parametrize("kind", EVERY)
def test_pickles_and_clones_carry_no_device_state(kind, device):
    X = skewed()
    scaler = make(kind, device=device).fit(X)
    before = pickle.dumps(scaler)
    Z = scaler.transform(X)
    assert pickle.dumps(scaler) == before
    assert b"cupy" not in before
    np.testing.assert_array_equal(pickle.loads(before).transform(X), Z)
    np.testing.assert_array_equal(clone(scaler).fit_transform(X), Z)


def test_a_grid_search_over_a_composite_model_matches():
    X = pd.DataFrame(skewed(60), columns=["a", "b", "c"])
    y = X @ [1, 2, 3] + skewed(60, 1, seed=1)[:, 0]

    def search(library):
        columns = ColumnTransformer(
            [("z", library.StandardScaler(), ["a", "b"]), ("r", library.RobustScaler(), ["c"])]
        ).set_output(transform="pandas")
        model = TransformedTargetRegressor(
            make_pipeline(columns, Ridge()), transformer=library.MinMaxScaler()
        )
        grid = {"regressor__columntransformer__z__with_std": [True, False]}
        return GridSearchCV(model, grid, cv=2, n_jobs=2).fit(X, y).cv_results_["mean_test_score"]

    assert_close(search(gs), search(preprocessing), 1e-10)


def test_weights_are_routed_through_a_pipeline():
    X, weights = skewed(), np.arange(40.0)
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = gs.StandardScaler().set_fit_request(sample_weight=True)
        ridge = Ridge().set_fit_request(sample_weight=False)
        make_pipeline(scaler, ridge).fit(X, X[:, 0], sample_weight=weights)
    assert_close(scaler.mean_, np.average(X, axis=0, weights=weights))


def test_copy_is_routed_past_scalers_that_lack_it_in_scikit_learn():
    with sklearn.config_context(enable_metadata_routing=True):
        first = gs.StandardScaler().set_transform_request(copy=True)
        pipeline, X = make_pipeline(first, gs.MinMaxScaler()).fit(skewed()), skewed()
        assert_close(pipeline.transform(X, copy=False), gs.minmax_scale(skewed()))
    assert_close(X, gs.scale(skewed()))


@pytest.mark.parametrize("name", [name for name in SHARED if name.islower()])
@pytest.mark.filterwarnings("ignore:n_quantiles")
def test_functions_follow_the_global_output_setting_where_scikit_learns_do(name):
    with sklearn.config_context(transform_output="pandas"):
        assert type(getattr(gs, name)(skewed())) is type(getattr(preprocessing, name)(skewed()))


@pytest.mark.parametrize("method", ["fit", "partial_fit", "fit_transform"])
def test_standard_scaler_calls_its_callbacks(method):
    X, events = skewed(), []

    class Recorder(FitCallback):
        def setup(self, estimator, context):
            events.append("setup")

        def on_fit_task_begin(self, estimator, context, *, X=None):
            events.append(X.shape)

        def on_fit_task_end(self, estimator, context):
            events.append(estimator.n_samples_seen_)

        def teardown(self, estimator, context):
            events.append("teardown")

    getattr(gs.StandardScaler().set_callbacks(Recorder()), method)(X)
    assert events == ["setup", X.shape, len(X), "teardown"]


@pytest.mark.skipif(not hasattr(FitCallback, "get_metadata_routing"), reason="needs 1.10")
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_metadata_is_routed_to_the_callbacks_that_request_it(method):
    seen = []

    class Reader(FitCallback):
        def setup(self, estimator, context): ...

        def on_fit_task_begin(self, estimator, context): ...

        def on_fit_task_end(self, estimator, context, *, note=None):
            seen.append(note)

        def teardown(self, estimator, context): ...

    with sklearn.config_context(enable_metadata_routing=True):
        scaler = gs.StandardScaler().set_callbacks(Reader().set_on_fit_task_end_request(note=True))
        getattr(scaler, method)(skewed(), sample_weight=np.ones(40), note="hello")
    assert seen == ["hello"]
    with pytest.raises(TypeError, match="unexpected keyword arguments.*note"):
        getattr(scaler, method)(skewed(), note="hello")


@pytest.mark.parametrize("n_quantiles", [1, 11, 1000])
def test_averaged_quantiles_are_numpys_and_weights_repeat_rows(n_quantiles, device):
    X, weights = skewed(100), np.arange(100) % 4
    X[3, 1] = np.nan
    percents, method = np.linspace(0, 1, n_quantiles) * 100, "averaged_inverted_cdf"
    scaler = gs.QuantileTransformer(n_quantiles=n_quantiles, method=method, device=device)
    assert_close(scaler.fit(X).quantiles_, np.nanpercentile(X, percents, 0, method=method))
    want = np.nanpercentile(X.repeat(weights, axis=0), percents, 0, method=method)
    Z = scaler.set_params(method="linear").fit_transform(X, sample_weight=weights)
    assert_close(scaler.quantiles_, want)
    assert_close(Z, scaler.transform(X))


def test_a_subclass_sees_the_users_own_input():
    class Doubling(gs.MaxAbsScaler):
        def fit(self, X, y=None):
            return super().fit(X * 2)

    assert_close(Doubling().fit_transform(np.array([[1.0], [4.0]])), [0.125, 0.5])


def test_quantile_warnings():
    with pytest.warns(UserWarning, match="n_quantiles is set to n_samples"):
        assert gs.QuantileTransformer().fit(skewed()).n_quantiles_ == 40
    with pytest.warns(UserWarning, match="takes effect only with sparse matrix"):
        make(gs.QuantileTransformer, ignore_implicit_zeros=True).fit(skewed())
