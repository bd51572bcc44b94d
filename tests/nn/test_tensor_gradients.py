"""Gradients and traces through the scalers themselves are right, or refused."""

import numpy as np
import pytest

import gpuscale as gs

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad

LEARNING = [
    gs.scale,
    gs.minmax_scale,
    gs.maxabs_scale,
    gs.robust_scale,
    gs.mad_scale,
    gs.power_transform,
    gs.quantile_transform,
    lambda x, **options: gs.log_transform(x, offset="auto", **options),
]


@pytest.fixture
def x():
    return torch.tensor(np.random.default_rng(0).lognormal(size=(6, 3)))


def by_backward(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


def by_dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def by_grad(function, x):
    return torch.func.grad(lambda x: function(x).sum())(x)


def by_jvp(function, x):
    return torch.func.jvp(function, (x,), (x.cos(),))[1]


def by_vmap(function, x):
    return torch.func.vmap(function)(torch.stack([x, 2 * x]))


ROUTES = [by_backward, by_dual, by_grad, by_jvp, by_vmap]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_gradient_through_statistics_is_refused(route, axis, x):
    for function in LEARNING:
        with pytest.raises(RuntimeError, match="WindowScaler.*to_torch"):
            route(lambda x, function=function: function(x, axis=axis), x)


@pytest.mark.parametrize("route", ROUTES)
def test_what_learns_nothing_is_differentiated(route, x):
    scaler = gs.StandardScaler().fit(x)
    mean, scale = torch.tensor(scaler.mean_), torch.tensor(scaler.scale_)
    for ours, formula in [
        (gs.normalize, torch.nn.functional.normalize),
        (lambda x: gs.normalize(x, axis=0), lambda x: x / x.norm(dim=0)),
        (gs.log_transform, torch.log1p),
        (gs.asinh_transform, torch.asinh),
        (gs.Normalizer().fit_transform, torch.nn.functional.normalize),
        (scaler.transform, lambda x: (x - mean) / scale),
        (gs.StandardScaler().fit([8.0, 12]).inverse_transform, lambda x: 2 * x + 10),
    ]:
        torch.testing.assert_close(route(ours, x), route(formula, x))


@pytest.mark.parametrize("route", ROUTES)
def test_fit_transform_gives_no_gradient_of_constant_statistics(route, x):
    with pytest.raises(RuntimeError, match=r"fit a scaler on X.detach\(\)"):
        route(gs.StandardScaler().fit_transform, x)


def test_values_are_given_where_no_gradient_is_taken(x):
    want = gs.scale(x)
    x.requires_grad_()
    torch.testing.assert_close(gs.StandardScaler().fit_transform(x), want)
    with torch.no_grad():
        torch.testing.assert_close(gs.scale(x), want)
    with pytest.raises(RuntimeError, match="have no gradient"):
        gs.normalize(x, return_norm=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_is_refused(x):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Model(torch.nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    scaler = gs.RobustScaler().fit(x)
    tracers = [torch.export.export, lambda model, args: make_fx(model)(*args)]
    if hasattr(torch.jit, "trace"):  # The newest torch has dropped it.
        tracers.append(torch.jit.trace)
    for function in scaler.transform, scaler.inverse_transform, gs.scale, gs.normalize:
        for trace in tracers:
            with pytest.raises(RuntimeError, match=r"to_torch\(\)"):
                trace(Model(function), (x,))


def test_compiled_code_calls_the_scaler_itself(x):
    scaler = gs.PowerTransformer().fit(x)

    def model(x):
        fitted = gs.MaxAbsScaler().partial_fit(x)
        return scaler.transform(x + 1) + gs.scale(x) + gs.normalize(x) + fitted.transform(x)

    compiled = torch.compile(model, backend="aot_eager")
    for batch in x, 3 * x + 1:
        torch.testing.assert_close(compiled(batch), model(batch))
        scaler.fit(batch + 5)
    with pytest.raises(RuntimeError, match=r"to_torch\(\)"):
        torch.compile(lambda x: scaler.transform(x), backend="eager", fullgraph=True)(x)


def test_a_warning_names_the_callers_line_with_the_compiler_loaded():
    pytest.importorskip("torch._dynamo")
    with pytest.warns(UserWarning, match="overflow") as seen:
        gs.minmax_scale(np.float16([0, 1]), (0, 1e6))
    assert [warning.filename for warning in seen] == [__file__]
