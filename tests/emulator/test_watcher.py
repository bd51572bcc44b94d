"""The watcher finds each kind of planted bug, and passes the corrected program.

Each program takes `correct`, and leaves out one event or wait without it.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

cupy = pytest.importorskip("cupy")
cupyx = pytest.importorskip("cupyx")

CODE = """
struct Scale { long long unused; const float* factors; };
extern "C" __global__ void scale(const float* x, float* out, Scale by) {
  out[threadIdx.x] = x[threadIdx.x] * by.factors[threadIdx.x];
}
"""
KERNEL = cupy.RawKernel(CODE, "scale")
SIZE = 8
PLANTED = {}


def finds(kind):
    def register(program):
        PLANTED[program] = kind
        return program

    return register


def scale(x, out, factors, stream=None):
    """Addresses go as integers, one of them within a struct."""
    by = np.array([(0, factors.data.ptr)], "i8,i8")
    KERNEL((1,), (SIZE,), (x.data.ptr, out.data.ptr, by), stream=stream)


def ready(*values):
    arrays = [cupy.full(SIZE, value, np.float32) for value in values]
    cupy.cuda.Device().synchronize()
    return arrays


def side_stream():
    return cupy.cuda.Stream(non_blocking=True)


def wait_for_device():
    cupy.cuda.Device().synchronize()


@finds("race")
def read_of_another_streams_result(correct):
    x, y, z = ready(2, 0, 0)
    side = side_stream()
    scale(x, y, x)
    if correct:
        side.wait_event(cupy.cuda.get_current_stream().record())
    scale(x, z, y, side)
    wait_for_device()


@finds("race")
def event_recorded_too_soon(correct):
    x, y, z = ready(2, 0, 0)
    one, other = side_stream(), side_stream()
    early = one.record()
    scale(x, y, x, one)
    other.wait_event(one.record() if correct else early)
    scale(y, z, x, other)
    wait_for_device()


@finds("race")
def table_rewritten_under_a_reader(correct):
    x, y, table = ready(2, 0, 3)
    # Only a stream that is not non-blocking takes turns with the default one.
    scale(x, y, table, cupy.cuda.Stream(non_blocking=not correct))
    table.set(np.ones(SIZE, np.float32))
    wait_for_device()


@finds("race")
def cupys_own_kernel_on_an_external_stream(correct):
    class Foreign:
        def __cuda_stream__(self):
            return 0, 0x7F00_0000

    x, y = ready(2, 0)
    with cupy.cuda.Stream.from_external(Foreign()) as external:
        y.fill(5)
    while correct and not external.done:
        pass
    scale(y, x, y)
    wait_for_device()


@finds("freed")
def table_freed_under_a_reader(correct):
    x, y, table = ready(2, 0, 3)
    side = side_stream()
    scale(x, y, table, side)
    if correct:
        cupy.cuda.get_current_stream().wait_event(side.record())
    del table
    wait_for_device()


@finds("freed")
def table_of_another_thread_freed_under_a_reader(correct):
    with ThreadPoolExecutor(1) as threads:
        threads.submit(table_freed_under_a_reader, correct).result()


@finds("overwritten")
def pinned_buffer_refilled_during_its_upload(correct):
    (x,), pinned, side = ready(0), cupyx.zeros_pinned(SIZE, np.float32), side_stream()
    x.data.copy_from_host_async(pinned.ctypes.data, x.nbytes, side)
    if correct:
        side.record().synchronize()
    pinned[:] = 1
    wait_for_device()


@finds("freed")
def pinned_buffer_dropped_during_its_upload(correct):
    (x,), pinned = ready(0), cupyx.zeros_pinned(SIZE, np.float32)
    x.data.copy_from_host_async(pinned.ctypes.data, x.nbytes)
    if correct:
        wait_for_device()
    del pinned


def captured(work):
    with side_stream() as stream:
        stream.begin_capture()
        work()
        return stream.end_capture()


@finds("capture")
def allocation_in_a_capture(correct):
    x, y = ready(2, 0)
    captured(lambda: scale(x, y if correct else cupy.empty_like(x), x))


@finds("capture")
def allocation_in_a_capture_from_a_warm_pool(correct):
    x, y = ready(2, 0)
    with side_stream() as stream:
        cupy.empty_like(x)
        stream.begin_capture()
        scale(x, y if correct else cupy.empty_like(x), x)
        stream.end_capture()


@finds("capture")
def wait_in_a_capture(correct):
    x, y = ready(2, 0)
    captured(lambda: (scale(x, y, x), correct or wait_for_device()))


@finds("freed")
def graph_outlives_its_table(correct):
    x, y, *tables = ready(2, 0, 3)
    graph = captured(lambda: scale(x, y, tables[0]))
    if not correct:
        tables.clear()
    ready(7)  # Takes the table's place, if it is free.
    graph.launch()


@finds("race")
def copy_from_a_device_that_is_still_writing(correct):
    x, y = ready(2, 0)
    scale(x, y, x)
    written = cupy.cuda.get_current_stream().record()
    with cupy.cuda.Device(1):
        if correct:
            cupy.cuda.get_current_stream().wait_event(written)
        copy = cupy.empty(SIZE, np.float32)
        copy.data.copy_from_device_async(y.data, y.nbytes)
        assert_array_equal(copy.get(), 4)


@finds("device")
def kernel_given_another_devices_table(correct):
    with cupy.cuda.Device(0 if correct else 1):
        (table,) = ready(3)
    x, y = ready(2, 0)
    scale(x, y, table)
    wait_for_device()


@pytest.mark.parametrize("program", PLANTED)
@pytest.mark.parametrize("correct", [False, True])
def test_planted_bug(two_devices, watcher, program, correct):
    program(correct)
    assert watcher.take() == (set() if correct else {PLANTED[program]})


def test_reuse_of_a_block_is_named(watcher):
    x, y, table = ready(2, 0, 3)
    scale(x, y, table, side_stream())
    address = table.data.ptr
    del table
    assert cupy.ones(SIZE, np.float32).data.ptr == address
    wait_for_device()
    assert "that the pool reused" in watcher.problems[1].message
    assert watcher.take() == {"freed", "race"}


def test_streams_may_read_one_table_and_write_parts_of_one_block(watcher):
    x, out = *ready(2), cupy.zeros((2, SIZE), np.float32)
    wait_for_device()
    for row in out:
        scale(x, row, x, side_stream())
    wait_for_device()
    assert_array_equal(out.get(), 4)


def test_an_upload_is_no_wait(watcher):
    """CuPy polls an event after each upload, to release its staging buffer."""
    y, side = *ready(0), side_stream()
    x = cupy.asarray(np.ones(SIZE, np.float32))
    scale(x, y, x, side)
    wait_for_device()
    assert watcher.take() == {"race"}


def test_the_host_sees_a_download_only_after_a_wait(watcher):
    (x,), pinned = ready(2), cupyx.zeros_pinned(SIZE, np.float32)
    x.data.copy_to_host_async(pinned.ctypes.data, x.nbytes)
    assert_array_equal(pinned, 0)
    wait_for_device()
    assert_array_equal(pinned, 2)


def test_a_graph_runs_at_each_launch_and_not_before(watcher):
    x, table = ready(1, 3)
    graph = captured(lambda: scale(x, x, table))
    assert_array_equal(x.get(), 1)
    graph.launch()
    graph.launch()
    assert_array_equal(x.get(), 9)


def test_memory_of_another_framework_can_be_followed(watcher):
    foreign, (x,) = np.zeros(SIZE, np.float32), ready(2)
    watcher.track(foreign.ctypes.data, foreign.nbytes)
    x.data.copy_from_async(foreign.ctypes.data, x.nbytes, side_stream())
    cupy.cuda.runtime.memsetAsync(foreign.ctypes.data, 1, foreign.nbytes, 0)
    wait_for_device()
    assert watcher.take() == {"race"}


def test_a_problem_that_is_not_taken_fails_and_the_pool_goes_off_again(emulator):
    from tests.emulator.watcher import watching

    with pytest.raises(AssertionError, match=r"race: .* test_watcher.py:\d+"), watching():
        read_of_another_streams_result(correct=False)
    assert not isinstance(cupy.empty(1).data.mem, cupy.cuda.memory.PooledMemory)


def test_each_device_has_its_own_part_of_the_pool(two_devices, watcher):
    with cupy.cuda.Device(1):
        cupy.ones(1)
    assert cupy.ones(1).device.id == 0
