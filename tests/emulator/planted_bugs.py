"""`python -m tests.emulator.planted_bugs BUG` fails if the emulator shows the bug."""

import sys
from pathlib import Path

import numpy as np


def run(bug):
    import cupy

    code = Path(__file__).with_suffix(".cu").read_text()
    module = cupy.RawModule(
        code=code, options=(f"-DBUG={bug}",), name_expressions=["histogram<16>"]
    )
    values = np.random.default_rng(0).integers(0, 17, 1000).astype(np.float32) / 16
    x = cupy.asarray(values)

    counts = cupy.zeros(16, np.uint32)
    module.get_function("histogram<16>")((2,), (128,), (x, np.int32(x.size), counts))
    np.testing.assert_array_equal(counts.get(), np.histogram(values, 16, (0, 1))[0])

    total = cupy.empty(1, np.float32)
    module.get_function("total")((1,), (128,), (x, total), shared_mem=16)
    np.testing.assert_array_equal(total.get(), [values[:512].sum()])


if __name__ == "__main__":
    import tests.emulator.fake_device  # noqa: F401

    run(sys.argv[1])
