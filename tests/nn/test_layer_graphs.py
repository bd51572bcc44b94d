"""Layers under torch.compile and exported to ONNX."""

import pytest
import torch

import gpuscale as gs
from tests.nn.cases import (
    HARD_COLUMNS,
    NORMS,
    SCALERS,
    Each,
    assert_matches,
    fitted,
    onnx_of,
    run_onnx,
    skewed,
)

pytestmark = pytest.mark.filterwarnings("ignore:n_quantiles", "ignore::DeprecationWarning")
DISTINCT = [("l2", False)] + [
    (name, invert) for name in ("minmax", "yeo-johnson", "normal") for invert in (False, True)
]
"""Between them, these take every step of the formulas."""


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def hard_case(name, invert, dtype):
    """Like `fitted`, with NaN, ties, the extremes, and years, where exp(t) - 1 would cancel."""
    years = torch.tensor(HARD_COLUMNS["old years"]).repeat(20)
    X = skewed(name, dtype=torch.float64)
    X = torch.stack([X[:, 0], X[:, 1].ceil(), years], 1).to(dtype)
    if name not in NORMS:
        X[7, 0] = torch.nan
    scaler = SCALERS[name]().fit(X)
    if invert:
        return scaler.inverse_transform, scaler.to_torch(True), scaler.transform(X)
    return scaler.transform, scaler.to_torch(), X


def side_by_side(cases, dtype, make=hard_case):
    """One module for the cases, its inputs, and a check of its outputs."""
    methods, layers, inputs = zip(*(make(*case, dtype) for case in cases), strict=True)

    def check(outputs, inputs):
        for (name, _), method, z, x in zip(cases, methods, outputs, inputs, strict=True):
            assert_matches(torch.as_tensor(z), method(x), name)

    return Each(layers).eval(), inputs, check


def test_every_layer_compiles_to_one_graph_for_any_batch():
    model, inputs, check = side_by_side(DISTINCT, torch.float64)
    compiled = torch.compile(model, fullgraph=True, backend="eager", dynamic=True)
    check(compiled(*inputs), inputs)
    fewer = [x[:17].clone() for x in inputs]
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled(*fewer), fewer)


def test_compiled_gradients_are_the_eager_ones():
    cases = [("yeo-johnson", False), ("normal", True)]
    model, inputs, _ = side_by_side(cases, torch.float64, fitted)
    inputs = [x.requires_grad_() for x in inputs]
    slopes = [
        torch.autograd.grad(sum(z.sum() for z in run(*inputs)), inputs)
        for run in (model, torch.compile(model, fullgraph=True, backend="eager"))
    ]
    torch.testing.assert_close(*slopes)


def test_a_compiled_layer_follows_load_state_dict():
    method, layer, x = fitted("standard")
    other = gs.StandardScaler().fit(x * 3).to_torch()
    compiled = torch.compile(other, fullgraph=True, backend="eager")
    compiled(x)
    other.load_state_dict(layer.state_dict())
    assert_matches(compiled(x), method(x), "standard")


def test_inductor_keeps_the_precision():
    X = torch.tensor(HARD_COLUMNS["latitudes"], dtype=torch.float32)[:, None].repeat(8, 16)
    scaler = gs.PowerTransformer(lambdas=[0.5] * 16).fit(X)
    compiled = torch.compile(scaler.to_torch(), fullgraph=True)
    assert_matches(compiled(X), scaler.transform(X), "yeo-johnson")


@pytest.mark.parametrize(
    ("dtype", "cases"),
    [(torch.float32, DISTINCT), (torch.float64, [("normal", False)])],
    ids=["float32", "float64"],
)
def test_onnx_runtime_matches_for_any_batch(dtype, cases, tmp_path):
    model, inputs, check = side_by_side(cases, dtype)
    path = onnx_of(model, inputs, tmp_path)
    for some in (inputs, [x[:1] for x in inputs]):
        check(run_onnx(path, some), some)
