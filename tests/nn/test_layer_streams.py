"""A layer's launches on the emulator. test_cuda_tensors.py has their like for a real card."""

from functools import partial

import numpy as np
import pytest
import torch

import gpuscale as gs
import gpuscale.nn.compiled
from tests.nn.cases import HARD_COLUMNS, KINDS, SCALERS, assert_matches, every_kind, skewed

VIEWS = {
    "dense": lambda X: X[:4],
    "unaligned": lambda X: X[1:],
    "channels last": lambda X: X.contiguous(memory_format=torch.channels_last),
    "strided": lambda X: X[::2],
    "cropped": lambda X: X[:, :, 1:4, 2:5],
}


@pytest.fixture
def cuda(watcher, monkeypatch):
    from tests.nn.pretend_cuda import PretendCuda

    return PretendCuda(monkeypatch, watcher)


def expected(method, x):
    return torch.from_numpy(method(x.numpy()))


def two_fits(name, shape=(60, 3), **options):
    X = skewed(name, shape)
    return X, *(SCALERS[name](**options).fit(rows.numpy()) for rows in (X * 0.5, X))


@pytest.mark.parametrize(
    ("name", "invert"), [(name, False) for name in KINDS] + [("minmax", True), ("normal", True)]
)
def test_a_call_is_one_launch_that_reads_the_buffers_as_they_are(cuda, emulator, name, invert):
    X, first, second = two_fits(name)
    method, x = second.transform, X
    if invert:
        method, x = second.inverse_transform, expected(second.transform, X)
    layer = first.to_torch(invert)
    layer(x)
    for buffer, new in zip(layer.buffers(), second.to_torch().buffers(), strict=True):
        buffer.data.copy_(new)
    emulator.clear()
    assert_matches(layer(x), expected(method, x), name)
    assert [launch.stream for launch in emulator.launches] == [cuda.main.cuda_stream]
    assert not emulator.copies
    assert not emulator.waits


@every_kind
def test_replaced_buffers_are_read_where_they_lie(cuda, name):
    X, first, second = two_fits(name)
    layer, other = first.to_torch(), second.to_torch().state_dict()
    layer(X)
    z = torch.func.functional_call(layer, other, X)
    assert_matches(z, expected(second.transform, X), name)
    assert_matches(layer(X), expected(first.transform, X), name)
    for key, buffer in layer.named_buffers():
        buffer.data = other[key]
    assert_matches(layer(X), expected(second.transform, X), name)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ["standard", "normal"])
def test_a_captured_graph_follows_its_input_and_a_checkpoint(cuda, cupy, name, view):
    X, first, second = two_fits(name, (5, 3, 5, 7), channel_axis=1)
    layer, static = first.to_torch(), VIEWS[view](torch.ones_like(X))
    cuda.track(*layer.buffers())
    layer(static)
    graph, z = cuda.capture(lambda: layer(static))
    static.copy_(VIEWS[view](X))
    layer.load_state_dict(second.to_torch().state_dict())
    graph.launch()
    cupy.cuda.Device().synchronize()
    assert_matches(z, expected(second.transform, static), name)


def test_buffers_outlast_a_call_on_a_side_stream(cuda):
    X, first, _ = two_fits("standard")
    layer = first.to_torch()
    layer(X)
    with cuda.stream(cuda.side):
        layer(X)
    for row in layer.StandardScaler.table().values():
        assert (row.data_ptr(), cuda.side) in cuda.recorded


@pytest.mark.parametrize("waits", [True, False])
def test_a_load_waits_for_a_call_on_a_side_stream(cuda, watcher, monkeypatch, waits):
    X, first, second = two_fits("standard")
    layer = first.to_torch()
    cuda.track(*layer.buffers())
    with cuda.stream(cuda.side):
        layer(X)
    layer.float()(X)  # A cast drops the routes, and must not forget the stream.

    def copy_on_the_current_stream(target, source):
        with cuda.current.for_cupy():
            cuda.view(target)[...] = cuda.view(source)
        return target

    monkeypatch.setattr(torch.Tensor, "copy_", copy_on_the_current_stream)
    if not waits:
        monkeypatch.setattr(cuda.main, "wait_stream", lambda _: None)
    layer.load_state_dict(second.to_torch().state_dict())
    assert watcher.take() == (set() if waits else {"race"})


@pytest.mark.parametrize(
    ("make", "invert", "rows", "x"),
    [
        (gs.StandardScaler, False, [0, 4e-42], [1e-37]),
        (lambda: gs.QuantileTransformer(n_quantiles=3), True, [0, 1, 1e40], [0.25, 0.505]),
    ],
)
def test_a_launch_suits_values_beyond_float32_that_come_later(cuda, make, invert, rows, x):
    with pytest.warns() if invert else np.errstate():  # Two rows give fewer quantiles.
        layer, x = make().fit([1.0, 2]).to_torch(invert), torch.tensor(x)
    layer(x)
    scaler = make().fit(rows)
    for buffer, new in zip(layer.buffers(), scaler.to_torch().buffers(), strict=True):
        buffer.copy_(new)
    want = expected(scaler.inverse_transform if invert else scaler.transform, x.double())
    assert_matches(layer(x), want.float(), "uniform")


def test_an_affine_gradient_takes_the_fused_launch(cuda, emulator):
    X, first, _ = two_fits("standard")
    first.to_torch(invert=True)(X.requires_grad_()).sum().backward()
    assert len(emulator.launches) == 1
    assert_matches(X.grad[0], torch.tensor(first.scale_).float(), "standard")


@pytest.mark.parametrize("name", ["clip", "yeo-johnson"])
def test_a_clipped_or_curved_gradient_takes_the_fused_launch(cuda, emulator, name):
    X, first, _ = two_fits(name)
    layer = first.to_torch()
    want = torch.func.grad(lambda x: layer(x).sum())(X)
    z = layer(X.requires_grad_())
    z.sum().backward()
    assert len(emulator.launches) == 1
    assert_matches(z, expected(first.transform, X.detach()), name)
    assert_matches(X.grad, want, name)


@pytest.mark.parametrize("name", ["standard", "yeo-johnson", "normal"])
def test_a_compiled_graphs_operator_is_one_launch_that_can_be_captured(cuda, cupy, emulator, name):
    X, first, _ = two_fits(name, (60, 2))
    years = torch.tensor(np.tile(HARD_COLUMNS["new years"], (2, 6)).T, dtype=torch.float32)
    layer, second = first.to_torch(), SCALERS[name]().fit(years.numpy())
    names, rows = zip(*next(layer.children()).named_buffers(), strict=True)
    scale = partial(torch.ops.gpuscale.scale, X, rows, " ".join(names), False, 1, torch.float32)
    cuda.track(*rows)
    emulator.clear()
    scale()
    assert (len(emulator.launches), emulator.copies, emulator.waits) == (1, [], [])
    graph, z = cuda.capture(scale)
    X.copy_(years)
    layer.load_state_dict(second.to_torch().state_dict())
    graph.launch()
    cupy.cuda.Device().synchronize()
    assert_matches(z, expected(second.transform, X), name)
