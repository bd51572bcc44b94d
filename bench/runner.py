"""Turns cases into rows. A row that fails is recorded, and the run goes on."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from functools import cache, partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from bench import meters
from bench.contenders import CONTENDERS
from bench.data import Input, to_host
from bench.plan import Case
from bench.reference import Dataset
from bench.results import EMULATOR, Row
from bench.scalers import POSITIVE_ONLY
from bench.trial import Trial


def run_case(case: Case, duration: float) -> Iterator[Row]:
    if case.suite == "first-call":
        return _first_calls(case)
    return _steady_calls(case, duration)


def fill_kernel_cache(cases: Sequence[Case]) -> None:
    """Run gpuscale's cases small and in parallel, so that the run proper compiles little."""
    jobs = [
        replace(case, scalers=(scaler,), contenders=("gpuscale",)).reshaped(
            max(case.source.shape[0] // 64, 1), *case.source.shape[1:]
        )
        for case in cases
        if case.suite in ("grid", "variants")
        for scaler in case.scalers
    ]
    with _fresh_processes() as pool:
        for job in jobs:
            # A failure here is met again, and recorded, in the run proper.
            pool.submit(_run_once, job)


def _run_once(case: Case) -> None:
    list(_steady_calls(case, duration=0))


def _fresh_processes(**options: Any) -> ProcessPoolExecutor:
    first_import = EMULATOR if EMULATOR in sys.modules else "bench"
    workers = min(16, os.cpu_count() or 1)
    return ProcessPoolExecutor(
        workers, get_context("spawn"), import_module, (first_import,), **options
    )


def _row(case: Case, name: str, scaler: str, operation: str, measure: Callable[[], Row]) -> Row:
    row = {"suite": case.suite, "input": asdict(case.source), "contender": name}
    row |= {"scaler": scaler, "operation": operation}
    try:
        return row | measure()
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}:{place.lineno}"
        return row | {"failure": f"{type(error).__name__} at {where}: {error}"[:2000]}


def _steady_calls(case: Case, duration: float) -> Iterator[Row]:
    dataset = cache(Dataset)
    trials: dict[tuple[str, str], Trial] = {}

    @cache
    def copy_seconds() -> float:
        values = dataset(replace(case.source, container="array"), False).values
        return meters.copy_seconds(values, case.source, duration)

    def measure(name: str, scaler: str, operation: str) -> Row:
        source = CONTENDERS[name].input_for(scaler, case.source, case.limits_peers)
        if (name, scaler) not in trials:
            is_new_contender = all(name != earlier for earlier, _ in trials)
            trials.clear()
            if is_new_contender and source.memory == "device":
                _release_device_memory()
            data = dataset(replace(source, container="array"), scaler in POSITIVE_ONLY)
            trials[name, scaler] = Trial(CONTENDERS[name], scaler, source, data)
        row: Row = {"copy_seconds": copy_seconds()}
        row |= trials[name, scaler].measure(operation, duration)
        row["gigabytes_per_second"] = row["bytes_moved"] / row["seconds"] / 1e9
        if source.shape != case.source.shape:
            row["measured_shape"] = source.shape
            row["seconds"] *= case.source.size / source.size
        return row

    for name, scaler, operations in case.trials():
        for operation in operations:
            yield _row(case, name, scaler, operation, partial(measure, name, scaler, operation))


def _release_device_memory() -> None:
    """CuPy and torch each keep freed memory from the other."""
    import_module("cupy").get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _first_calls(case: Case) -> Iterator[Row]:
    """Each scaler has a kernel cache of its own, empty for one process and full for the next."""
    with TemporaryDirectory() as caches:
        for operation in ("cold", "warm"):
            with _fresh_processes(max_tasks_per_child=1) as pool:
                calls = {
                    scaler: pool.submit(_first_call, scaler, case.source, Path(caches, scaler))
                    for scaler in case.scalers
                }
            if operation in case.operations:
                for scaler, call in calls.items():
                    yield _row(case, "gpuscale", scaler, operation, call.result)


def _first_call(scaler: str, source: Input, kernel_cache: Path) -> Row:
    os.environ["CUPY_CACHE_DIR"] = str(kernel_cache)
    # Made on the host, so that nothing is compiled before the clock starts.
    data = Dataset(replace(source, memory="host"), scaler in POSITIVE_ONLY)
    trial = Trial(CONTENDERS["gpuscale"], scaler, source, data)
    call = meters.waiting(
        partial(trial.estimator.fit_transform, source.xp.asarray(trial.X)), source
    )
    start = perf_counter()
    result, _ = call()
    return {"seconds": perf_counter() - start, "error": trial.check(to_host(result))}
