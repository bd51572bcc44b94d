import math

import numpy as np
import pytest
from scipy import sparse

from gpuscale import LogTransformer
from tests.power.oracle import mp

STEPS = np.array([1.0, 2, 4, 7, 11, 19])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize(
    ("x", "offset", "base"),
    [
        (3e-9 * STEPS, 1, math.e),
        (1e30 * STEPS, 1, 10),
        (1e-30 * STEPS, 0, 2),
        (1 + 1e-6 * STEPS, 0, 0.5),
        (1000 + STEPS / 8, -1000.1, 1.001),
    ],
)
def test_matches_the_formula_and_inverts(x, offset, base, dtype, tolerance, device):
    x, scaler = x.astype(dtype), LogTransformer(offset=offset, base=base, device=device)
    z = scaler.fit_transform(x)
    want = [float(mp.log(mp.mpf(value) + offset, base)) for value in x.tolist()]
    np.testing.assert_allclose(z, want, rtol=tolerance)
    np.testing.assert_allclose(scaler.inverse_transform(z), x, rtol=10 * tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("minimum", [0, -0.1, -1e20])
def test_auto_offset_lifts_the_minimum_to_one(minimum, dtype, device):
    X = np.array([[minimum, 0.5, np.nan], [5, 3, np.nan]], dtype)
    scaler = LogTransformer(offset="auto", device=device)
    Z = scaler.fit_transform(X)
    np.testing.assert_allclose(Z[0], [0, math.log(1.5), np.nan], rtol=2e-6)
    np.testing.assert_array_equal(scaler.offset_, [1 - float(X[0, 0]), 1, 1])


def test_an_assigned_offset_replaces_the_fitted_one_whole():
    scaler = LogTransformer(offset="auto").fit([-1e20, 0])
    scaler.offset_ = 5
    np.testing.assert_allclose(scaler.transform([0.0]), math.log(5))


@pytest.mark.parametrize("method", ["fit", "transform"])
def test_the_edge_of_the_domain_is_refused(method, device):
    scaler = LogTransformer(device=device).fit([[1, 1]])
    with pytest.raises(ValueError, match=r"value -1 in column 1.*offset='auto'"):
        getattr(scaler, method)(np.array([[0.0, -1]]))


@pytest.mark.parametrize(
    "parameters", [{"base": 1}, {"base": 0}, {"base": np.inf}, {"offset": np.inf}, {"offset": "x"}]
)
def test_bad_parameters(parameters):
    with pytest.raises(ValueError, match=f"'{next(iter(parameters))}' parameter"):
        LogTransformer(**parameters).fit(STEPS)


def test_sparse_input_needs_an_offset_of_one():
    X = sparse.csr_array(np.diag(STEPS))
    np.testing.assert_allclose(LogTransformer().fit_transform(X).data, np.log1p(STEPS))
    with pytest.raises(ValueError, match="offset=1"):
        LogTransformer(offset=2).fit(X)
