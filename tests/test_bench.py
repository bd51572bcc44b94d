"""The benchmark at toy size, so that it works the first time it meets a large machine."""

import copy
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

import gpuscale
from bench import figures, results
from bench.__main__ import main
from bench.contenders import Limit
from bench.data import Input, generate, to_host
from bench.meters import with_memory
from bench.page import publish
from bench.plan import PLANS, Case
from bench.reference import Dataset
from bench.runner import run_case
from bench.scalers import SCALERS
from bench.summary import summarize


@pytest.fixture
def bench(tmp_path):
    def run(arguments, status=0):
        path = tmp_path / "run.json"
        assert main(["--toy", "--output", str(path), *arguments.split()]) == status
        return results.load(path)

    return run


def found(run, key):
    return {row[key] for row in run["rows"]}


def test_every_cpu_suite_runs(bench):
    pytest.importorskip("dask_ml")
    run = bench("--device cpu")
    assert len(run["rows"]) == run["planned"]
    assert found(run, "suite") == {case.suite for case in PLANS["cpu"](1e9, False)}
    assert found(run, "scaler") == set(SCALERS)
    assert run["arguments"] == "--toy --device cpu"
    assert run["kernels"] == results.kernels_hash()
    assert run["versions"]["numpy"] == np.__version__


@pytest.mark.cuda
def test_every_gpu_input_runs(bench):
    run = bench("--device cuda --scaler standard --no-peers")
    assert len(run["rows"]) == run["planned"]
    # torch cannot see the emulator.
    assert found(run, "suite") | {"layer"} == {case.suite for case in PLANS["cuda"](1e9, False)}


@pytest.mark.cuda
def test_every_scaler_runs_beside_the_cupy_peers(bench):
    run = bench("--device cuda --suite peers --layout row --peer CuPy")
    assert found(run, "scaler") == set(SCALERS)
    assert found(run, "contender") == {"gpuscale", "CuPy"}


@pytest.mark.cuda
def test_array_api_peer_runs():
    case = Case("peers", Input((200, 3), memory="device"), ("fit",), ("Array API",), ("max-abs",))
    (row,) = run_case(case, duration=0)
    assert row["error"] < 1e-6


@pytest.mark.parametrize("memory", ["host", "device"])
def test_peak_memory_counts_what_is_freed_again(cupy, memory):
    source = Input((1, 1), memory=memory)
    empty = partial(source.xp.empty, dtype=np.uint8)
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        _, held = with_memory(lambda: (empty(2**20), empty(2**21))[0], source)
    assert held == pytest.approx({"peak_bytes": 3 * 2**20, "kept_bytes": 2**20}, rel=0.01)


def test_inputs_are_as_described(device):
    def values(**traits):
        memory = "device" if device == "cuda" else "host"
        return generate(Input((2000, 3), memory=memory, **traits), positive=False)

    assert values(layout="column").flags.f_contiguous
    assert values(layout="strided").strides == (24, 8)
    assert np.isnan(to_host(values(kind="nan"))).mean() == pytest.approx(0.1, abs=0.02)
    assert len(np.unique(to_host(values(kind="tied"))[:, 0])) < 12
    assert (np.diff(to_host(values(kind="sorted")), axis=0) > 0).all()
    assert np.median(to_host(values()), axis=0) == pytest.approx([0.25, 0.5, 0.75], rel=0.2)


@pytest.mark.parametrize("fault", [1.0, np.nan])
def test_the_check_sees_one_wrong_value_in_the_last_row(fault):
    data = Dataset(Input((5000, 7)), positive=False)
    scaled = StandardScaler().fit_transform(data.values)
    assert data.error(scaled, "standard") < 1e-6
    scaled[-1, -1] += fault
    assert data.error(scaled, "standard") > 0.1


def test_failed_rows_are_recorded_and_the_run_goes_on(bench, monkeypatch, capsys):
    def out_of_memory(self, X):
        raise MemoryError("no room")

    monkeypatch.setattr(gpuscale.StandardScaler, "fit_transform", lambda self, X: X)
    monkeypatch.setattr(gpuscale.MinMaxScaler, "fit_transform", out_of_memory)
    filters = "--suite headline --operation fit_transform --scaler standard min-max robust"
    wrong, failed, right = bench(f"--device cpu --no-peers {filters}", status=1)["rows"]
    assert wrong["failure"].startswith("WrongResultError")
    assert "seconds" not in wrong
    assert "no room" in failed["failure"]
    assert right["seconds"] > 0
    assert "2 failed" in capsys.readouterr().out


def test_a_spent_budget_keeps_the_rows_so_far(bench):
    run = bench("--device cpu --budget 0")
    assert len(run["rows"]) == 1 < run["planned"]


def test_filters_that_match_nothing_are_refused(bench):
    with pytest.raises(SystemExit):
        bench("--device cpu --shape 5")


def test_a_slow_peer_loses_columns_before_rows():
    limit = Limit(values=1000, columns=8)
    assert limit.shrink(Input((200, 32))).shape == (200, 5)
    assert limit.shrink(Input((5000, 32))).shape == (1000, 1)
    assert limit.shrink(Input((10, 32))).shape == (10, 8)
    assert Limit(values=1000).shrink(Input((200, 20))).shape == (50, 20)


def made_up_row(suite, contender, operation, passes, seconds, **more):
    source = Input((1000, 32), memory="device")
    return {
        "suite": suite,
        "input": asdict(source),
        "contender": contender,
        "scaler": "robust",
        "operation": operation,
        "seconds": seconds,
        "copy_seconds": 2.0,
        "bytes_moved": passes * source.nbytes,
        "gigabytes_per_second": 1.0,
        **more,
    }


MADE_UP_RUN = {
    "device": "cuda",
    "hardware": "Made-up card",
    "versions": {"cupy": "14"},
    "commit": "c0ffee",
    "kernels": "5eed",
    "date": "2000-01-01",
    "arguments": "",
    "toy": False,
    "emulated": False,
    "planned": 4,
    "seconds": 1,
    "rows": [
        made_up_row("grid", "gpuscale", "fit", 1, 3.0),
        made_up_row("grid", "gpuscale", "transform", 2, 4.6),
        made_up_row("peers", "gpuscale", "fit_transform", 3, 8.0),
        made_up_row("peers", "torch", "fit_transform", 3, 4.0, measured_shape=[100, 32]),
    ],
}


def test_figures_are_in_reads_and_copies_and_beside_their_targets():
    by_table = {figure.table: figure for figure in figures.figures_of(MADE_UP_RUN)}
    assert (by_table[figures.FIT].value, by_table[figures.FIT].target) == (3, 4)
    assert by_table[figures.TRANSFORM].gap == pytest.approx(2.3 / 1.15)
    assert by_table[figures.PEERS].value == 0.5
    summary = summarize(MADE_UP_RUN)
    assert "~0.50!" in summary
    assert "2 of 3 targets missed" in summary


def test_the_page_shows_the_latest_figures_and_the_losses(tmp_path):
    later = copy.deepcopy(MADE_UP_RUN) | {"date": "2000-01-02"}
    later["rows"] = [made_up_row("grid", "gpuscale", "fit", 1, 3.5)]
    publish([later, MADE_UP_RUN], tmp_path)
    page = (tmp_path / "performance.md").read_text()
    for text in ("Made-up card", "c0ffee", "5eed", "| 3.50 |", "**2.30**", "0.50 times faster"):
        assert text in page
    assert "| 3.00 |" not in page
    assert "robust" in (tmp_path / "performance.svg").read_text()


@pytest.mark.parametrize("flag", ["toy", "emulated"])
def test_only_real_runs_are_published(tmp_path, flag):
    with pytest.raises(ValueError, match="not published"):
        publish([MADE_UP_RUN | {flag: True}], tmp_path)
