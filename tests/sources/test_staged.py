"""Host arrays on the GPU: whole, in chunks, and short of memory."""

from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context

import gpuscale as gs
from tests.sources.common import assert_same_fit, table

X = table(18_000)
LAYOUTS = {
    "rows": (X, None),
    "columns": (np.asfortranarray(X), None),
    "strided": (X[::-2, ::2], None),
    "channels": (np.ascontiguousarray(X.reshape(3, 6000, 6).swapaxes(1, 2)), 1),
}


@pytest.fixture
def staged(cupy):
    from gpuscale.sources import staged

    return staged


@pytest.fixture
def small_chunks(staged, monkeypatch):
    monkeypatch.setattr(staged, "CHUNK_BYTES", 100_000)


@contextmanager
def device_memory(cupy, limit):
    pool = cupy.cuda.MemoryPool()
    pool.set_limit(size=limit)
    with cupy.cuda.using_allocator(pool.malloc):
        yield


def mapped(rows, folder):
    np.save(folder / "rows.npy", rows)
    return np.load(folder / "rows.npy", mmap_mode="r")


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("rows", "axis"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_crosses_in_chunks(rows, axis, tmp_path):
    reference = gs.MinMaxScaler(device="cpu", channel_axis=axis).fit(rows)
    for host in (rows, mapped(rows, tmp_path)):
        scaler = gs.MinMaxScaler(device="cuda", channel_axis=axis).fit(host)
        assert_same_fit(scaler, reference)
        assert scaler.backend_ == "cuda"
        assert_allclose(scaler.transform(host), reference.transform(rows), rtol=0, atol=1e-12)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("scaler", [gs.MADScaler, gs.QuantileTransformer, gs.PowerTransformer])
def test_multi_pass_fits_of_a_memory_map(scaler, tmp_path):
    rows = mapped(X[:, 1:3], tmp_path)
    assert_same_fit(scaler(device="cuda").fit(rows), scaler(device="cpu").fit(rows))


@pytest.mark.usefixtures("small_chunks")
def test_weights_travel_with_their_rows(tmp_path):
    weights = np.arange(len(X)) % 7
    reference = gs.StandardScaler(device="cpu").fit(X, sample_weight=weights)
    for host in (X, mapped(X, tmp_path)):
        assert_same_fit(
            gs.StandardScaler(device="cuda").fit(host, sample_weight=weights), reference
        )


@pytest.mark.usefixtures("small_chunks")
def test_in_place_and_bad_input_in_a_late_chunk():
    scaler, rows = gs.MinMaxScaler(device="cuda", copy=False).fit(X), X.copy()
    rows[-1, 2] = np.inf
    for copy in (True, False):
        with pytest.raises(ValueError, match="infinity in column 2"):
            scaler.transform(rows, copy=copy)
    assert_array_equal(rows[:-1], X[:-1])
    rows[-1] = X[-1]
    assert scaler.transform(rows) is rows
    assert_array_equal(rows, scaler.transform(X, copy=True))


@pytest.mark.usefixtures("small_chunks")
def test_what_fits_is_uploaded_once_and_a_map_in_bounded_chunks(emulator, tmp_path):
    def uploads(rows):
        emulator.copies.clear()
        gs.MADScaler(device="cuda").fit(rows)
        return [size for size, from_device, to_device in emulator.copies if to_device > from_device]

    assert X.nbytes <= sum(uploads(X)) < 1.5 * X.nbytes
    assert max(uploads(mapped(X[:, :3], tmp_path))) <= 2 * 100_000


def test_short_of_memory_the_chunks_shrink(cupy):
    rows = np.tile(X, (8, 1))
    reference = gs.MinMaxScaler(device="cpu").fit(rows)
    with device_memory(cupy, rows.nbytes // 2):
        scaler = gs.MinMaxScaler(device="cuda").fit(rows)
        scaled = scaler.transform(rows)
    assert_same_fit(scaler, reference)
    assert_allclose(scaled, reference.transform(rows), rtol=0, atol=1e-12)


def test_out_of_memory_is_a_clear_error_that_loses_nothing(cupy):
    scaler, rows = gs.MinMaxScaler(device="cuda", copy=False).fit(X[:99]), X.copy()
    with device_memory(cupy, 4096):
        for method in (scaler.fit, scaler.transform):
            with pytest.raises(MemoryError, match="too little free memory.*device='cpu'"):
                method(rows)
    assert_array_equal(rows, X)
    assert_same_fit(scaler, gs.MinMaxScaler().fit(X[:99]))


@pytest.mark.hardware
@pytest.mark.parametrize("order", ["C", "F"])
def test_an_array_larger_than_the_device_on_a_stream_of_its_own(cupy, order):
    """Full-size chunks, where a missing wait between the streams would show."""
    rows = np.random.default_rng(0).standard_normal((8_000_000, 16), np.float32)
    rows = np.asarray(rows, order=order)
    reference = gs.RobustScaler(device="cpu").fit(rows)
    with cupy.cuda.Stream(non_blocking=True), device_memory(cupy, rows.nbytes * 3 // 4):
        scaler = gs.RobustScaler(device="cuda").fit(rows)
        with config_context(assume_finite=True):
            scaled = scaler.transform(rows)
    assert_same_fit(scaler, reference)
    assert_allclose(scaled, reference.transform(rows), rtol=4e-6, atol=4e-6)
    assert_same_fit(gs.RobustScaler(device="cuda").fit(rows), reference)
