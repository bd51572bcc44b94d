"""The whole suite on the GPU, and compute-sanitizer on every kernel. Records the result.

    python -m tests.gpu_check

It installs nothing. With no GPU it runs on the emulator, with ASan and TSan as the sanitizers.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from bench.results import describe_machine
from tests import gpu, scripts
from tests.emulator import sanitizers

EVERY_KERNEL = ("-m", "tests.cuda.every_kernel")
PYTEST = ("-m", "pytest", "-q", "-rfEs")


def compute_sanitizer(tool):
    # CuPy and the driver learn some things from calls that fail, which is no fault of a kernel.
    launcher = ("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1")
    return {"launcher": (*launcher, "--report-api-errors=no")}


def steps():
    """The arguments and options of `scripts.python` for each step."""
    suite = (*PYTEST, "-m", "not hardware", "-n", "auto", "--dist", "worksteal")
    if not gpu.REAL:
        return {
            "tests": (suite, {}),
            "asan": (EVERY_KERNEL, sanitizers.address()),
            "tsan": (EVERY_KERNEL, sanitizers.thread()),
        }
    return {
        "tests": (suite, {}),
        # One at a time: some take a good part of the card's memory.
        "hardware": ((*PYTEST, "-m", "hardware"), {}),
        "memcheck": (EVERY_KERNEL, compute_sanitizer("memcheck")),
        "racecheck": (EVERY_KERNEL, compute_sanitizer("racecheck")),
    }


def run(name, arguments, options):
    print(f"== {name}", flush=True)
    start = time.monotonic()
    process = scripts.python(*arguments, **options)
    print(process.stdout, flush=True)
    return {
        "passed": process.returncode == 0,
        "summary": process.stdout.strip().rpartition("\n")[2].strip("= "),
        "seconds": round(time.monotonic() - start),
    }


def main():
    plan = steps()
    record = scripts.ROOT / ("docs/gpu-check.json" if gpu.REAL else "build/emulator-check.json")
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, default=record, help="default: %(default)s")
    parser.add_argument("--steps", nargs="+", choices=plan, default=list(plan))
    options = parser.parse_args()

    results = dict.fromkeys(plan, "not run")
    report = describe_machine("cuda") | {"steps": results}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in options.steps:
        results[name] = run(name, *plan[name])
        options.output.write_text(json.dumps(report, indent=2) + "\n")
    print(json.dumps(report, indent=2))
    return 0 if all(results[name]["passed"] for name in options.steps) else 1


if __name__ == "__main__":
    sys.exit(main())
