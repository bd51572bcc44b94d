"""Sparse input behaves as it does in scikit-learn, and gives what dense input does."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import preprocessing

import gpuscale as gs
from tests.sparse.samples import (
    NOT_IN_SKLEARN,
    ZERO_KEEPING,
    assert_matches,
    case_id,
    messy,
    table,
)

each_scaler = pytest.mark.parametrize("case", ZERO_KEEPING, ids=case_id)
FORMATS = ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"]


def build(case, **more):
    return getattr(gs, case[0])(**case[1], **more)


@each_scaler
@pytest.mark.parametrize("container", [sp.csr_array, sp.csc_matrix, messy])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("missing", [False, True])
def test_matches_dense(case, container, dtype, missing):
    X = table(case[0], dtype, missing=missing)
    scaler = build(case).fit(container(X))
    want = build(case).fit_transform(X)
    if case[0] == "QuantileTransformer":
        want[X == 0] = 0
    Z = scaler.transform(container(X))
    assert_matches(Z, want)
    if hasattr(scaler, "inverse_transform"):
        back = scaler.inverse_transform(Z.toarray())
        assert_matches(scaler.inverse_transform(Z), np.where(X == 0, 0, back))


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize(
    "case", [case for case in ZERO_KEEPING if case[0] not in NOT_IN_SKLEARN], ids=case_id
)
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_every_format_comes_back_as_from_sklearn(case, kind):
    for format in FORMATS:
        X = getattr(sp, f"{format}_{kind}")(np.rint(table(case[0], rows=40) * 9).astype(np.int64))
        theirs = getattr(preprocessing, case[0])(**case[1]).fit(X)
        if case[0] == "QuantileTransformer":  # Its definition of a quantile changed in 1.10.
            theirs.quantiles_ = np.percentile(X.toarray(), theirs.references_ * 100, axis=0)
        want, got = theirs.transform(X), build(case).fit_transform(X)
        assert type(got) is type(want)
        assert_matches(got, want.toarray())


@each_scaler
def test_input_is_left_alone_and_shares_nothing(case):
    for X in (messy(table(case[0])), sp.csr_array(table(case[0])), sp.csc_array(table(case[0]))):
        parts = X.data, X.indices, X.indptr
        before = [part.copy() for part in parts]
        Z = build(case).fit_transform(X)
        for part, copy, output in zip(parts, before, (Z.data, Z.indices, Z.indptr), strict=True):
            assert_array_equal(part, copy)
            assert not np.shares_memory(part, output)


@each_scaler
def test_in_place(case):
    dense = table(case[0])
    X = sp.csr_array(dense).asformat("csc" if case[0] == "QuantileTransformer" else "csr")
    scaler, want = build(case, copy=False).fit(X), build(case).fit_transform(X).toarray()

    X.data.flags.writeable = False
    assert_matches(scaler.transform(X), want)
    assert_array_equal(X.toarray(), dense)

    X = X.copy()
    broken = X.copy()
    broken.data[-1] = np.inf
    with pytest.raises(ValueError, match="infinity"):
        scaler.transform(broken)
    assert_array_equal(broken.data[:-1], X.data[:-1])

    assert scaler.transform(X) is X
    assert_matches(X, want)


@each_scaler
@pytest.mark.parametrize("container", [sp.csr_array, sp.csc_array])
def test_infinity_names_its_column(case, container):
    X = table(case[0])
    scaler = build(case).fit(container(X))
    X[7, 3] = np.inf
    for method in (scaler.fit, scaler.transform):
        with pytest.raises(ValueError, match="infinity in column 3"):
            method(container(X))


@each_scaler
def test_matrix_without_entries(case):
    Z = build(case).fit_transform(sp.csr_array((20, 3)))
    assert (Z.shape, Z.nnz) == ((20, 3), 0)


@each_scaler
def test_is_never_made_dense(case):
    X = sp.random_array(
        (200_000, 2_000), density=5e-5, random_state=np.random.default_rng(0), format="csr"
    )
    tracemalloc.start()
    build(case).fit_transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # dense, it is 3.2e9


@pytest.mark.parametrize(
    ("scaler", "error", "message"),
    [
        (gs.StandardScaler(), ValueError, "Cannot center sparse matrices"),
        (gs.RobustScaler(), ValueError, "Cannot center sparse matrices"),
        (gs.MinMaxScaler(), TypeError, "Consider using MaxAbsScaler"),
        (gs.PowerTransformer(), TypeError, "dense data is required"),
        (gs.LogTransformer(offset=9), ValueError, "only with offset=1"),
        (gs.LogTransformer(), ValueError, "value -2 in column 1"),
        (gs.QuantileTransformer(n_quantiles=2), ValueError, "only accepts non-negative"),
        (gs.Normalizer(), ValueError, "NaN in column 2"),
        (gs.MaxAbsScaler(channel_axis=0), ValueError, "transpose"),
    ],
)
def test_refusals(scaler, error, message):
    with pytest.raises(error, match=message):
        scaler.fit(sp.csr_array([[1.0, 0, np.nan], [0, -2, 1]]))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (sp.csr_array((0, 3)), "0 sample"),
        (sp.coo_array(np.ones(3)), "Reshape your data"),
        (sp.csr_array([[1j]]), "Complex data"),
        (sp.csr_array(2**60 + np.array([[1], [2], [4]])), "cannot tell apart"),
    ],
)
def test_unusable_matrices(X, message):
    with pytest.raises(ValueError, match=message):
        gs.MaxAbsScaler().fit(X)


def test_ignoring_implicit_zeros_keeps_explicit_ones():
    X = sp.csc_array(([-4.0, 0, 1, 9, np.nan], [0, 2, 3, 5, 6], [0, 5, 5]), shape=(50, 2))
    options = {"n_quantiles": 4, "ignore_implicit_zeros": True}
    scaler = gs.QuantileTransformer(**options).fit(X)
    assert_array_equal(scaler.quantiles_, [[-4, 0], [0, 0], [1, 0], [9, 0]])
    assert_allclose(scaler.transform(X).data, [0, 1 / 3, 2 / 3, 1, np.nan])


@pytest.mark.parametrize("ignore", [False, True])
def test_subsample_loses_no_detail(ignore):
    X = sp.random_array((40_000, 1), density=0.02, random_state=0)
    options = {"n_quantiles": 200, "ignore_implicit_zeros": ignore}
    drawn = gs.QuantileTransformer(subsample=200, random_state=0, **options).fit(X)
    exact = np.quantile(X.data if ignore else X.toarray(), np.linspace(0, 1, 200))
    assert_allclose(drawn.quantiles_[:, 0], exact, atol=1e-12)


@pytest.mark.parametrize("case", ZERO_KEEPING[:2], ids=case_id)
def test_batches_equal_the_whole(case):
    X = table(case[0], missing=True)
    batches = [sp.csr_array(X[:2]), X[2:30], sp.coo_array(X[30:31]), sp.csc_array(X[31:])]
    whole, scaler = build(case).fit(X), build(case)
    for batch in batches:
        scaler.partial_fit(batch)
    for fitted in (scaler, build(case).fit_batches(batches)):
        assert_allclose(fitted.scale_, whole.scale_, rtol=1e-13)
        assert_array_equal(fitted.n_samples_seen_, whole.n_samples_seen_)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("maxabs_scale", {}),
        ("robust_scale", {"with_centering": False}),
        ("normalize", {}),
        ("quantile_transform", {"n_quantiles": 3}),  # Every release of it agrees on the median.
    ],
)
def test_functions_match_sklearn(name, options, axis):
    X = sp.csr_array(table("QuantileTransformer", rows=30))
    want = getattr(preprocessing, name)(X, axis=axis, **options)
    got = getattr(gs, name)(X, axis=axis, **options)
    assert type(got) is type(want)
    assert_matches(got, want.toarray())


def test_scale_function_gives_csc_as_in_sklearn():
    X = sp.csr_array(table("StandardScaler"))
    got, want = (library.scale(X, with_mean=False) for library in (gs, preprocessing))
    assert type(got) is type(want)
    assert_matches(got, want.toarray())
