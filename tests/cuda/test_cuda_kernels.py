"""Every kernel compiles for real cards, and is clean under the sanitizers."""

import json
import re
from collections import defaultdict

import pytest

from tests import scripts
from tests.cuda import nvrtc
from tests.emulator import sanitizers

pytestmark = pytest.mark.emulator

READS_ALL_OF_X = (
    "summarise",
    "map_columns",
    "rank_columns",
    "unit_rows",
    "count_bins",
    "gather_bins",
)

RECORD_SOURCES = """
import json
from tests.cuda import every_kernel
from tests.emulator import fake_device
every_kernel.run()
print(json.dumps(fake_device.sources))
"""


@pytest.fixture(scope="module")
def programs():
    """The name expressions that were launched, by code and options."""
    names = defaultdict(list)
    for code, options, expressions in json.loads(scripts.output_of("-c", RECORD_SOURCES)):
        names[code, tuple(options)] += expressions or []
    return names


def test_every_kernel_is_launched(programs):
    written = "".join(path.read_text() for path in (scripts.ROOT / "kernels").glob("*.cu*"))
    kernels = set(re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", written))
    launched = {name.partition("<")[0] for names in programs.values() for name in names}
    assert launched == kernels >= set(READS_ALL_OF_X)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_nvrtc_compiles_every_kernel_and_the_hot_ones_do_not_spill(programs, architecture):
    spills = {}
    for (code, options), names in programs.items():
        usage = nvrtc.compile_for(architecture, code, options, names)
        spills |= {name: usage[name] for name in names if usage[name].spilled_bytes}
    assert {name: use for name, use in spills.items() if name.startswith(READS_ALL_OF_X)} == {}


def test_a_spill_would_be_seen():
    code = """extern "C" __global__ void __launch_bounds__(1024) f(volatile double* x) {
      double held[64];
      _Pragma("unroll") for (int i = 0; i < 64; i++) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 64; i++) x[i] = held[63 - i];
    }"""
    assert nvrtc.compile_for("sm_90", code, (), None)["f"].spilled_bytes > 0


@pytest.mark.parametrize("sanitizer", [sanitizers.address, sanitizers.thread])
def test_every_kernel_is_clean_under(sanitizer):
    assert "agrees" in scripts.output_of("-m", "tests.cuda.every_kernel", **sanitizer())
