"""A run as a JSON file: where and on what it was made, and one row for each measurement."""

import hashlib
import json
import os
import platform
import subprocess
import sys
from datetime import UTC, datetime
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from bench import vectors

Row = dict[str, Any]
Run = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
EMULATOR = "tests.emulator.fake_device"
PACKAGES = ("numpy", "scipy", "scikit-learn", "torch", "jax", "pandas", "polars", "dask", "dask-ml")


def kernels_hash() -> str:
    digest = hashlib.sha256()
    for path in sorted((ROOT / "kernels").rglob("*.cu*")):
        digest.update(path.name.encode() + path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:12]


def current_commit() -> str:
    if not (ROOT / ".git").exists():
        return "unknown"
    command = ["git", "describe", "--always", "--exclude=*"]
    commit = subprocess.check_output(command, cwd=ROOT, text=True).strip()
    # A run that overwrites published results has changed nothing that it measures.
    changes = ["git", "diff", "--quiet", "HEAD", "--", "gpuscale", "kernels", "bench/*.py"]
    return commit + "-dirty" * bool(subprocess.call(changes, cwd=ROOT))


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cores = import_module("joblib").cpu_count()
    return f"{next(names, platform.machine())}, {cores} cores"


def describe_machine(device: str) -> Run:
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = {"python": platform.python_version()}
    versions |= {name: installed[name] for name in PACKAGES if name in installed}
    hardware = _processor()
    if device == "cuda":
        cupy = import_module("cupy")
        card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"]
        hardware = f"{card.decode()}; {hardware}"
        versions |= {"cupy": cupy.__version__}
        versions |= {"nvrtc": ".".join(map(str, cupy.cuda.nvrtc.getVersion()))}
    return {
        "device": device,
        "emulated": device == "cuda" and EMULATOR in sys.modules,
        "hardware": hardware,
        "vectors": vectors.level(),
        "versions": versions,
        "kernels": kernels_hash(),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def save(run: Run, path: Path) -> None:
    """One row to a line, and renamed into place so that a killed run leaves a whole file."""
    heading = json.dumps({key: value for key, value in run.items() if key != "rows"})
    rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in run["rows"])
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(f'{heading[:-1]}, "rows": [\n{rows}\n]}}\n', encoding="utf-8")
    os.replace(draft, path)


def load(path: Path) -> Run:
    run: Run = json.loads(path.read_text(encoding="utf-8"))
    return run
