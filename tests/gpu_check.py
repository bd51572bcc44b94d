"""Test and time a GPU in two commands, each of which ends within nine minutes.

    python -m tests.gpu_check first     # the CUDA tests, the headline benchmark, a tuning sweep
    python -m tests.gpu_check second    # compute-sanitizer, the other benchmarks and tests

It runs from the checkout, needs pytest and pytest-xdist, installs nothing, and saves after every
step. With no GPU it runs on the emulator at toy size, with ASan and TSan as the sanitizers, which
only checks this script.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bench.results import current_commit, describe_machine
from bench.suites import suites_for
from tests import gpu, scripts
from tests.emulator import sanitizers

SECONDS = {
    "first": {"hardware": 90, "tests": 110, "grid": 100, "peers": 140, "sweep": 80},
    "second": {
        "whole-card": 70,
        "memcheck": 100,
        "racecheck": 110,
        "other-benchmarks": 160,
        "other-tests": 80,
    },
}
"""Each step's share of the time. What one leaves goes to the next."""
STOPPING_SECONDS = 5
"""Between the interrupt that lets a step report what it has, and its end."""
BENCHMARK_MARGIN = 25
"""For the benchmark to start and to finish its last row."""
PROCESSES = min(12, os.cpu_count() or 1)
TESTS = {
    "hardware": ("hardware and not whole_card", PROCESSES),
    "tests": ("cuda and not hardware", PROCESSES),
    "whole-card": ("whole_card", 1),
    "other-tests": ("not cuda", PROCESSES),
}
"""Each step's marks, and how many of its tests run side by side."""


class Command(NamedTuple):
    arguments: tuple
    launcher: tuple = ()
    environment: tuple = ()


def pytest_command(marks, processes, options):
    """Workers that crash are replaced: conftest.py ends one whose CUDA context has broken."""
    return Command(
        (
            *("-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider", "-m", marks),
            *("--continue-on-collection-errors", f"-n{processes}", "--max-worker-restart=99"),
            *options.tests,
        )
    )


def sanitizer_command(tool):
    every_kernel = ("-m", "tests.cuda.every_kernel")
    if not gpu.REAL:
        settings = sanitizers.address() if tool == "memcheck" else sanitizers.thread()
        return Command(every_kernel, environment=tuple(settings.items()))
    # CuPy and the driver learn some things from calls that fail, which is no fault of a kernel.
    flags = (f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no")
    return Command(every_kernel, launcher=("compute-sanitizer", *flags))


def benchmark_command(step, suites, seconds, options):
    return Command(
        (
            *("-m", "bench", *(("--device", "cuda") if gpu.REAL else ("--emulate",))),
            *("--suite", *suites, "--budget", f"{seconds - BENCHMARK_MARGIN:.0f}"),
            *("--output", options.output / f"{step}.json", "--commit", options.commit),
            *options.benchmark.split(),
        )
    )


def command_of(step, seconds, options):
    suites = {"grid": ["grid", "latency"], "peers": ["peers"], "sweep": ["sweep"]}
    taken = [name for names in suites.values() for name in names]
    suites["other-benchmarks"] = [name for name in suites_for("cuda") if name not in taken]
    if step in suites:
        return benchmark_command(step, suites[step], seconds, options)
    if step in TESTS:
        return pytest_command(*TESTS[step], options)
    return sanitizer_command(step)


def run(command, seconds):
    """The outcome and the output. Nothing is left running after `seconds`."""
    environment = {"PYTHONPATH": str(scripts.ROOT), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                [*command.launcher, sys.executable, *map(str, command.arguments)],
                cwd=scripts.ROOT,
                env=os.environ | environment | dict(command.environment),
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        except FileNotFoundError as error:
            return "could not start", str(error)
        try:
            outcome = "failed" if process.wait(max(0, seconds - STOPPING_SECONDS)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGINT)
                process.wait(STOPPING_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return outcome, log.read()


def _parser():
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu_check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("part", choices=SECONDS)
    add("--output", type=Path, default="build/gpu-check", help="a folder (default: %(default)s)")
    add("--commit", help="the commit to record, in a copy of the tree without git")
    add("--steps", nargs="+", help="only these, which then share all the time")
    add("--tests", nargs="+", default=[], help="only these test files")
    add("--benchmark", default="", help='more options for it, as in --benchmark="--gigabytes 1"')
    return parser


def main(arguments):
    start, parser = time.monotonic(), _parser()
    options = parser.parse_args(arguments)
    options.output, options.commit = options.output.resolve(), options.commit or current_commit()
    shares = SECONDS[options.part]
    steps = options.steps or list(shares)
    if not set(steps) <= set(shares):
        parser.error(f"the steps of this part are {', '.join(shares)}")
    stretch = sum(shares.values()) / sum(shares[step] for step in steps)

    options.output.mkdir(parents=True, exist_ok=True)
    results = {step: {"outcome": "not run"} for step in shares}
    record = describe_machine("cuda") | {"commit": options.commit, "steps": results}
    deadline = start
    with (options.output / f"{options.part}.log").open("w") as log:
        for step in steps:
            began, deadline = time.monotonic(), deadline + stretch * shares[step]
            outcome, output = run(command_of(step, deadline - began, options), deadline - began)
            results[step] = {"outcome": outcome, "seconds": round(time.monotonic() - began)}
            results[step]["summary"] = _summary(output)
            for stream in (log, sys.stdout):
                print(f"== {step}: {outcome}", output, sep="\n", file=stream, flush=True)
            (options.output / f"{options.part}.json").write_text(json.dumps(record, indent=1))
    print(json.dumps(record, indent=1))
    return int(any(results[step]["outcome"] != "passed" for step in steps))


def _summary(output):
    """The benchmark's counts of rows and targets, or else the last line."""
    lines = output.strip().splitlines()
    return [line for line in lines if " rows in " in line or "targets missed" in line] or lines[-1:]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
