"""An exact fit of Parquet files that hold several times the memory the process may take."""

import re
import resource
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import gpuscale as gs
from tests.scripts import output_of

FILES, FILE_ROWS = 48, 1_000_000
ROWS = FILES * FILE_ROWS
CAP = 400 * 2**20
STRIDE = 1_000_003


def write(folder):
    """Columns with known quartiles, 1.5 GB as int64: ascending, descending, permuted and tied."""
    for number in range(FILES):
        row = np.arange(number * FILE_ROWS, (number + 1) * FILE_ROWS)
        columns = {"up": row, "down": -row, "mixed": row * STRIDE % ROWS, "tied": row // FILE_ROWS}
        encoding = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
        pq.write_table(pa.table(columns), folder / f"{number}.parquet", **encoding)


def fit_under_the_cap(folder):
    def batches():
        for path in folder.iterdir():
            yield from pq.ParquetFile(path).iter_batches(use_threads=False)

    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    scaler = gs.RobustScaler().fit_batches(batches)
    middle = (ROWS - 1) / 2
    assert_array_equal(scaler.center_, [middle, -middle, middle, 23.5])
    assert_array_equal(scaler.scale_, [middle, middle, middle, 23.5])
    print(Path("/proc/self/status").read_text())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_parquet_files_larger_than_a_memory_cap(tmp_path):
    write(tmp_path)
    # Thread stacks and Arrow's own allocator reserve memory that would count against the cap.
    frugal = {"OMP_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    status = output_of("-m", __name__, tmp_path, **frugal)
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024
    assert peak < CAP


if __name__ == "__main__":
    fit_under_the_cap(Path(sys.argv[1]))
