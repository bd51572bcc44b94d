"""The two commands for a short time on a GPU work, here at toy size on the emulator."""

import json
import time

import pytest

from bench import results
from bench.page import publish
from tests import gpu_check, scripts
from tests.gpu_check import Command

FEW_ROWS = (
    "--benchmark=--scaler standard --shape 32 --layout row --operation transform fit_transform"
)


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
    }, process.stdout
    assert process.returncode == 1


def test_a_step_that_hangs_is_stopped_with_its_children_and_its_output_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "STOPPING_SECONDS", 0.5)
    late = tmp_path / "late"
    hang = f"trap '' INT; echo started; (sleep 2; touch {late}) & wait"
    outcome, outputs = gpu_check.run([Command((), launcher=("sh", "-c", hang))], seconds=1)
    assert (outcome, outputs) == ("out of time", ["started\n"])
    time.sleep(1.5)
    assert not late.exists()


def test_a_missing_tool_is_an_outcome():
    assert gpu_check.run([Command((), launcher=("no-such-tool",))], 10)[0] == "could not start"


def test_the_shares_of_the_tests_add_up_to_all_of_them():
    def collected(*share):
        output = scripts.output_of("-m", "pytest", "--co", "-q", *share, __file__)
        return [line for line in output.splitlines() if "::" in line]

    assert sorted(collected("--share=0/2") + collected("--share=1/2")) == sorted(collected())
