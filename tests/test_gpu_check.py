"""The two commands for a short time on a GPU work, here at toy size on the emulator."""

import json
import time
from types import SimpleNamespace

import pytest

from bench import results
from bench.page import publish
from tests import gpu_check, scripts
from tests.gpu_check import Command

FEW_ROWS = (
    "--benchmark=--scaler standard --shape 32 --layout row --operation transform fit_transform"
)
BREAKS_ITS_CONTEXT = """
from cupy_backends.cuda.api import runtime
from tests import gpu

def fail():
    raise runtime.CUDARuntimeError(700)

def test_bad_access(cupy):
    gpu.REAL, runtime.deviceSynchronize = True, fail

def test_later(cupy):
    runtime.deviceSynchronize()
"""


def check(folder, *arguments):
    process = scripts.python("-m", "tests.gpu_check", *arguments, "--output", folder, FEW_ROWS)
    steps = json.loads((folder / f"{arguments[0]}.json").read_text())["steps"]
    return process, {step: result["outcome"] for step, result in steps.items()}


@pytest.mark.parametrize("part", gpu_check.SECONDS)
def test_each_part_is_budgeted_under_nine_minutes(part):
    assert sum(gpu_check.SECONDS[part].values()) < 9 * 60 - 15


@pytest.mark.emulator
def test_the_first_part_saves_every_step_and_none_can_be_published(tmp_path):
    tests = ("tests/emulator/test_watcher.py", "tests/cuda/test_cuda_hardware.py")
    process, outcomes = check(tmp_path, "first", "--tests", *tests)
    assert outcomes == dict.fromkeys(gpu_check.SECONDS["first"], "passed"), process.stdout
    assert process.returncode == 0
    runs = [results.load(tmp_path / f"{step}.json") for step in ("grid", "peers", "sweep")]
    assert "CuPy" in {row["contender"] for row in runs[1]["rows"]}
    assert [row["contender"] for row in runs[2]["rows"][:2]] == ["gpuscale", "MAP_BYTES=128"]
    for run in runs:
        with pytest.raises(ValueError, match="not published"):
            publish([run | {"toy": False}], tmp_path)


@pytest.mark.emulator
def test_the_second_part_goes_on_after_a_failure(tmp_path):
    steps = ("other-tests", "memcheck", "other-benchmarks")
    process, outcomes = check(tmp_path, "second", "--steps", *steps, "--tests", "tests/missing.py")
    assert outcomes == {
        "other-tests": "failed",
        "memcheck": "passed",
        "other-benchmarks": "passed",
        "racecheck": "not run",
        "whole-card": "not run",
    }, process.stdout
    assert process.returncode == 1


def test_a_step_that_hangs_is_stopped_with_its_children_and_its_output_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "STOPPING_SECONDS", 0.5)
    late = tmp_path / "late"
    hang = f"trap '' INT; echo started; (sleep 2; touch {late}) & wait"
    outcome, output = gpu_check.run(Command((), launcher=("sh", "-c", hang)), seconds=1)
    assert (outcome, output) == ("out of time", "started\n")
    time.sleep(1.5)
    assert not late.exists()


def test_a_missing_tool_is_an_outcome():
    assert gpu_check.run(Command((), launcher=("no-such-tool",)), 10)[0] == "could not start"


@pytest.mark.emulator
def test_a_broken_context_costs_only_the_test_that_broke_it(tmp_path):
    (tmp_path / "test_broken.py").write_text(BREAKS_ITS_CONTEXT)
    options = SimpleNamespace(tests=["-p", "tests.conftest", "-c", "pyproject.toml", tmp_path])
    outcome, output = gpu_check.run(gpu_check.pytest_command("cuda", 1, options), 120)
    assert outcome == "failed"
    assert "2 passed" in output, output
