"""Test and time a GPU in two commands, each of which ends within nine minutes.

    python -m tests.gpu_check first     # the CUDA tests, the headline benchmark, a tuning sweep
    python -m tests.gpu_check second    # compute-sanitizer, the other benchmarks and tests

It runs from the checkout, installs nothing, and saves after every step. With no GPU it runs on the
emulator at toy size, with ASan and TSan as the sanitizers, which only checks this script.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from bench.results import current_commit, describe_machine
from bench.suites import suites_for
from tests import gpu, scripts
from tests.emulator import sanitizers

SECONDS = {
    "first": {"tests": 130, "hardware": 50, "grid": 100, "peers": 150, "sweep": 90},
    "second": {"memcheck": 120, "racecheck": 140, "other-benchmarks": 170, "other-tests": 90},
}
"""Each step's share of the time. What one leaves goes to the next."""
STOPPING_SECONDS = 5
"""Between the interrupt that lets a step report what it has, and its end."""
BENCHMARK_MARGIN = 25
"""For the benchmark to start and to finish its last row."""
PROCESSES = min(8, os.cpu_count() or 1)


class Command(NamedTuple):
    arguments: tuple
    launcher: tuple = ()
    environment: tuple = ()


def pytest_commands(marks, options, processes=PROCESSES):
    arguments = ("-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider", "-m", marks)
    arguments += ("--continue-on-collection-errors",)
    return [
        Command((*arguments, f"--share={share}/{processes}", *options.tests))
        for share in range(processes)
    ]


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


def commands_of(step, seconds, options):
    """They run side by side."""
    suites = {"grid": ["grid", "latency"], "peers": ["peers"], "sweep": ["sweep"]}
    taken = [name for names in suites.values() for name in names]
    suites["other-benchmarks"] = [name for name in suites_for("cuda") if name not in taken]
    if step in suites:
        return [benchmark_command(step, suites[step], seconds, options)]
    if step in ("memcheck", "racecheck"):
        return [sanitizer_command(step)]
    if step == "hardware":  # Alone, since some take or measure a good part of the card's memory.
        return pytest_commands("hardware", options, processes=1)
    return pytest_commands("cuda and not hardware" if step == "tests" else "not cuda", options)


def run(commands, seconds):
    """The outcome, and each command's output. Nothing is left running after `seconds`."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
        processes = []
        stack.callback(_signal, processes, signal.SIGKILL)
        try:
            processes.extend(map(_start, commands, logs))
        except FileNotFoundError as error:
            return "could not start", [str(error)]
        in_time = _wait(processes, deadline - STOPPING_SECONDS)
        if not in_time:
            _signal(processes, signal.SIGINT)
            _wait(processes, deadline)
        for log in logs:
            log.seek(0)
        # pytest gives 5 for a share with no tests in it.
        codes = {process.returncode for process in processes}
        passed = 0 in codes and codes <= {0, 5}
        outcome = "out of time" if not in_time else "passed" if passed else "failed"
        return outcome, [log.read() for log in logs]


def _start(command, log):
    environment = {"PYTHONPATH": str(scripts.ROOT), "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(
        [*command.launcher, sys.executable, *map(str, command.arguments)],
        cwd=scripts.ROOT,
        env=os.environ | environment | dict(command.environment),
        stdout=log,
        stderr=subprocess.STDOUT,
        process_group=0,
    )


def _wait(processes, deadline):
    try:
        for process in processes:
            process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return False
    return True


def _signal(processes, number):
    """To each process and its children."""
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)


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
            outcome, outputs = run(commands_of(step, deadline - began, options), deadline - began)
            results[step] = {"outcome": outcome, "seconds": round(time.monotonic() - began)}
            results[step]["summary"] = [line for output in outputs for line in _summary(output)]
            for stream in (log, sys.stdout):
                print(f"== {step}: {outcome}", *outputs, sep="\n", file=stream, flush=True)
            (options.output / f"{options.part}.json").write_text(json.dumps(record, indent=1))
    print(json.dumps(record, indent=1))
    return int(any(results[step]["outcome"] != "passed" for step in steps))


def _summary(output):
    """The benchmark's counts of rows and targets, or else the last line."""
    lines = output.strip().splitlines()
    return [line for line in lines if " rows in " in line or "targets missed" in line] or lines[-1:]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
