"""Time gpuscale beside its peers and the copy floor, checking each result first."""

import argparse
import shlex
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from time import perf_counter, strftime

from tqdm import tqdm

from bench import results
from bench.contenders import CONTENDERS, OPERATIONS
from bench.data import DTYPES, KINDS, LAYOUTS
from bench.plan import GIGABYTES, PLANS, Case
from bench.runner import fill_kernel_cache, run_case
from bench.scalers import SCALERS
from bench.summary import summarize
from gpuscale.backends.dispatch import cuda_problem

ROW_SECONDS = {"cuda": 0.02, "cpu": 0.1}
SAVE_EVERY_SECONDS = 0.5


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", choices=PLANS, help="default: cuda where gpuscale can use it")
    add("--output", type=Path, help="the JSON file (default: a new one in build/)")
    add("--budget", type=float, default=float("inf"), help="start no row after these seconds")
    add("--seconds", type=float, help=f"how long to repeat each call (default: {ROW_SECONDS})")
    add("--gigabytes", type=float, help=f"the size of the large inputs (default: {GIGABYTES})")
    add("--full", action="store_true", help="every variant at every width and layout")
    add("--no-limits", action="store_true", help="give slow peers the whole input too")
    add("--toy", action="store_true", help="tiny inputs, to check the harness")
    add("--emulate", action="store_true", help="the GPU cases at toy size on the tests' emulator")
    add("--no-precompile", action="store_true", help="quicker where the kernel cache is warm")
    add("--commit", help="the commit to record, in a copy of the tree without git")

    add = parser.add_argument_group("filters").add_argument
    suites = dict.fromkeys(case.suite for plan in PLANS.values() for case in plan(1e9, False))
    filters: dict[str, Collection[str]] = {
        "suite": suites,
        "scaler": SCALERS,
        "layout": LAYOUTS,
        "dtype": DTYPES,
        "kind": KINDS,
        "operation": OPERATIONS,
    }
    for name, choices in filters.items():
        add(
            f"--{name}",
            nargs="+",
            choices=choices,
            default=choices,
            metavar=name.upper(),
            help=", ".join(choices),
        )
    add("--shape", nargs="+", help="feature counts such as 127, or shapes such as 256x64")
    peers = [name for name, contender in CONTENDERS.items() if contender.is_peer]
    add("--peer", nargs="+", choices=peers, default=peers, metavar="PEER", help=", ".join(peers))
    add("--no-peers", action="store_const", const=[], dest="peer", help="gpuscale alone")
    return parser


def _repeatable(arguments: Sequence[str]) -> str:
    """The arguments, without those that mean nothing on another machine."""
    local = argparse.ArgumentParser()
    local.add_argument("--output")
    local.add_argument("--commit")
    return shlex.join(local.parse_known_args(arguments)[1])


def _selected(options: argparse.Namespace) -> Iterator[Case]:
    nbytes = 1e9 * (options.gigabytes or GIGABYTES[options.device])
    for case in PLANS[options.device](nbytes, options.full):
        source = case.source
        shape_names = {str(source.features), "x".join(map(str, source.shape))}
        if not (
            case.suite in options.suite
            and source.layout in options.layout
            and source.dtype in options.dtype
            and source.kind in options.kind
            and shape_names.intersection(options.shape or shape_names)
        ):
            continue
        contenders = (
            name
            for name in case.contenders
            if (name in options.peer or not CONTENDERS[name].is_peer)
            and CONTENDERS[name].can_run(source)
        )
        case = replace(
            case,
            contenders=tuple(contenders),
            limits_peers=not options.no_limits,
            scalers=tuple(name for name in case.scalers if name in options.scaler),
            operations=tuple(name for name in case.operations if name in options.operation),
        )
        if any(case.trials()):
            yield case.as_toy() if options.toy else case


def _measure(cases: list[Case], options: argparse.Namespace, run: results.Run) -> None:
    start = saved_at = perf_counter()
    if options.device == "cuda" and not (options.toy or options.no_precompile):
        fill_kernel_cache(cases)
    # In a log, a line every few seconds is enough.
    interval = 0.1 if sys.stderr.isatty() else 15
    with tqdm(total=run["planned"], unit="row", mininterval=interval, maxinterval=60) as progress:
        for case in cases:
            progress.set_description(f"{case.suite} {case.source}", refresh=False)
            for row in run_case(case, options.seconds):
                run["seconds"] = perf_counter() - start
                run["rows"].append(row | {"finished_at": round(run["seconds"], 2)})
                if perf_counter() - saved_at > SAVE_EVERY_SECONDS:
                    results.save(run, options.output)
                    saved_at = perf_counter()
                progress.update()
                if run["seconds"] > options.budget:
                    return


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.emulate:
        import_module(results.EMULATOR)
        options.device, options.toy = "cuda", True
    options.device = options.device or ("cpu" if cuda_problem(0) else "cuda")
    if options.seconds is None:
        options.seconds = 0 if options.toy else ROW_SECONDS[options.device]
    options.output = options.output or Path(strftime(f"build/{options.device}-%Y%m%d-%H%M%S.json"))

    cases = list(dict.fromkeys(_selected(options)))
    if not cases:
        parser.error(f"no {options.device} case passes these filters")
    run: results.Run = results.describe_machine(options.device) | {
        "commit": options.commit or results.current_commit(),
        "arguments": _repeatable(arguments),
        "toy": options.toy,
        "planned": sum(len(operations) for case in cases for *_, operations in case.trials()),
        "seconds": 0,
        "rows": [],
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            _measure(cases, options, run)
    finally:
        results.save(run, options.output)
        print(f"Results are in {options.output}\n{summarize(run)}")
    return int(any("failure" in row for row in run["rows"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
