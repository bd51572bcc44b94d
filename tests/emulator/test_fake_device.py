"""What the emulator adds to CuPy; and, run on a GPU too, that both give the same answers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from tests import scripts

LANES = np.arange(32)
FILL = 'extern "C" __global__ void fill(float* out, float value) { out[threadIdx.x] = value; }'


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_sync(~0u, lane, 3, 8)", LANES // 8 * 8 + 3),
        ("__shfl_down_sync(~0u, lane, 3)", np.where(LANES < 29, LANES + 3, LANES)),
        ("__shfl_up_sync(~0u, lane, 3, 16)", np.where(LANES % 16 >= 3, LANES - 3, LANES)),
        ("__shfl_xor_sync(~0u, lane, 5)", LANES ^ 5),
        ("__ballot_sync(~0u, lane % 2)", 0xAAAAAAAA),
        ("__match_any_sync(~0u, lane / 4)", 0xF << LANES // 4 * 4),
        ("__all_sync(~0u, lane) + 2 * __any_sync(~0u, lane)", 2),
        ("__syncthreads_count(lane < 5)", 5),
        ("__clz(lane)", [32 - int(lane).bit_length() for lane in LANES]),
        ("__float2int_rd(1e9f * (lane - 1.5f))", np.clip(1e9 * (LANES - 1.5), -(2**31), 2**31 - 1)),
    ],
)
def test_intrinsic(cupy, expression, expected):
    body = f"int lane = threadIdx.x; out[lane] = {expression};"
    kernel = cupy.RawKernel(f'extern "C" __global__ void f(long long* out) {{ {body} }}', "f")
    out = cupy.empty(32, np.int64)
    kernel((1,), (32,), (out,))
    assert_array_equal(out.get(), expected)


def test_inverse_normal(cupy):
    p = np.concatenate([[0, 0.5, 1], np.logspace(-300, -1, 50), np.linspace(0.1, 1 - 1e-9, 50)])
    kernel = cupy.ElementwiseKernel("float64 p", "float64 z", "z = normcdfinv(p)")
    assert_allclose(kernel(cupy.asarray(p)).get(), special.ndtri(p), rtol=4e-15)


def test_cupys_own_routines(cupy):
    host = np.random.default_rng(0).integers(0, 9, (103, 7)).astype(np.float32)
    x = cupy.asarray(host)
    assert_array_equal((x[::-2] - x[1]).get(), host[::-2] - host[1])
    assert_array_equal(x.sum(axis=0).get(), host.sum(axis=0))
    assert_array_equal(x.cumsum(axis=1).get(), host.cumsum(axis=1))
    assert_array_equal(cupy.sort(x, axis=0).get(), np.sort(host, axis=0))
    assert_array_equal(x.argsort(axis=0).get(), host.argsort(axis=0, kind="stable"))
    assert_array_equal(cupy.lexsort(x).get(), np.lexsort(host))


def test_a_struct_goes_by_value_and_a_kernel_writes_pinned_memory(cupy):
    import cupyx

    code = """struct Line { int times; double plus; };
    extern "C" __global__ void f(Line line, double* out) { *out = line.times * 2 + line.plus; }"""
    line = np.array((3, 0.5), np.dtype([("times", "i4"), ("plus", "f8")], align=True))
    out = cupyx.zeros_pinned(1)
    cupy.RawKernel(code, "f")((1,), (1,), (line, out.ctypes.data))
    cupy.cuda.get_current_stream().synchronize()
    assert out[0] == 6.5


def test_threads_launch_at_once(cupy):
    kernel = cupy.RawKernel(FILL, "fill")

    def fill(value):
        out = cupy.empty(1024, np.float32)
        kernel((8,), (1024,), (out, np.float32(value)))
        return set(out.get())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fill, range(40))) == [{value} for value in range(40)]


def test_launches_copies_and_waits_are_recorded(cupy, emulator):
    out = cupy.empty(8, np.float32)
    with cupy.cuda.Stream() as stream:
        cupy.RawKernel(FILL, "fill")((2,), (8,), (out, np.float32(1)))
        out.get()
    assert emulator.launches == [("fill", (2, 1, 1), (8, 1, 1), stream.ptr)]
    assert emulator.copies == [(32, True, False)]
    assert emulator.waits == ["stream"]


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("block", "rest", "shared_bytes", "complaint"),
    [
        (1, (), 0, "takes 2 arguments, not 1"),
        (1, (1.0,), 0, "a float of 4 bytes, not a float of 8"),
        (1, (np.int32(1),), 0, "a float of 4 bytes, not an integer of 4"),
        (1025, (np.float32(1),), 0, "invalid grid"),
        (1, (np.float32(1),), 50_000, "max_dynamic_shared_size_bytes"),
    ],
)
def test_a_bad_launch_is_refused(cupy, block, rest, shared_bytes, complaint):
    arguments = (cupy.empty(block, np.float32), *rest)
    with pytest.raises((TypeError, RuntimeError), match=complaint):
        cupy.RawKernel(FILL, "fill")((1,), (block,), arguments, shared_mem=shared_bytes)


@pytest.mark.emulator
def test_fresh_memory_is_poisoned(cupy):
    assert np.isnan(cupy.empty(5).get()).all()


@pytest.mark.cuda
def test_importing_it_after_cupy_is_refused():
    process = scripts.python("-c", "import cupy, tests.emulator.fake_device")
    assert "before cupy" in process.stdout
