"""Every kernel compiles for real cards, and is clean under the sanitizers."""

import re

import pytest

from tests import scripts
from tests.cuda import nvrtc
from tests.emulator import sanitizers

pytestmark = pytest.mark.emulator

# Those that read all of X, but for selection's rare later rounds (KEYED is true).
HOT = re.compile(
    r"summarise|screen|map_columns|rank_columns|unit_\w*rows|scale_windows|(count|gather)_bins<.*false"
)


def test_every_kernel_is_launched():
    written = "".join(path.read_text() for path in (scripts.ROOT / "kernels").rglob("*.cu*"))
    kernels = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", written)
    launched = {name.partition("<")[0] for names in nvrtc.programs().values() for name in names}
    assert launched == set(kernels)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
def test_nvrtc_compiles_every_kernel_and_the_hot_ones_do_not_spill(architecture):
    hot = {name: use for name, use in nvrtc.usage(architecture) if HOT.match(name)}
    spills = [f"{name}: {use}" for name, use in hot.items() if use.spilled_bytes]
    assert hot
    assert not spills, "\n".join(spills)


def test_a_spill_would_be_seen():
    code = """extern "C" __global__ void __launch_bounds__(1024) f(volatile double* x) {
      double held[64];
      _Pragma("unroll") for (int i = 0; i < 64; i++) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 64; i++) x[i] = held[63 - i];
    }"""
    assert nvrtc.compile_for("sm_90", code)["f"].spilled_bytes > 0


@pytest.mark.parametrize("sanitizer", [sanitizers.address, sanitizers.thread])
def test_every_kernel_is_clean_under(sanitizer):
    assert "agrees" in scripts.output_of("-m", "tests.cuda.every_kernel", **sanitizer())
