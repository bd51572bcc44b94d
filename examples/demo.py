"""Every scaler on two real data sets, and what scaling does for a nearest-neighbour classifier.

Run it from the checkout, as `python -m examples.demo`.
"""

import argparse
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import gpuscale as gs

PLACES = {
    "gpu": "on the GPU",
    "emulator": "the CUDA kernels on a CPU emulator; g++ builds them first, for about a minute",
    "cpu": "on the CPU, through NumPy",
}


def scalers(device):
    return {
        "min-max": gs.MinMaxScaler(device=device),
        "max-abs": gs.MaxAbsScaler(device=device),
        "standard": gs.StandardScaler(device=device),
        "robust": gs.RobustScaler(device=device),
        "MAD": gs.MADScaler(device=device),
        "L2 norm": gs.Normalizer(device=device),
        "log": gs.LogTransformer(device=device),
        "asinh": gs.AsinhTransformer(device=device),
        # Breast-cancer has zeros, which Box-Cox takes only with an offset.
        "Box-Cox": gs.PowerTransformer(method="box-cox", offset="auto", device=device),
        "Yeo-Johnson": gs.PowerTransformer(device=device),
        "quantile": gs.QuantileTransformer(n_quantiles=100, device=device),
    }


def has_gpu():
    from cupy_backends.cuda.api import runtime

    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False


def obstacle(place):
    """Why the scalers cannot run on "gpu", "emulator" or "cpu"; None if they can."""
    if place == "cpu":
        return None
    if not find_spec("cupy"):
        return 'CuPy is not installed (pip install ".[cuda13]", or ".[cuda12]")'
    if place == "gpu":
        return None if has_gpu() else "the CUDA driver finds no GPU"
    return None if sys.platform == "linux" and shutil.which("g++") else "it needs Linux and g++"


def choose(wanted):
    for place in PLACES if wanted == "auto" else [wanted]:
        if not (reason := obstacle(place)):
            return place
        print(f"Not on the {place}: {reason}.")
    sys.exit("Use --on cpu, or make demo ON=cpu, to run without the CUDA kernels.")


def accuracy(X, y, *steps):
    model = make_pipeline(*steps, KNeighborsClassifier(5))
    return cross_val_score(model, X, y, cv=StratifiedKFold(5, shuffle=True, random_state=0)).mean()


def round_trip_error(scaler, X, Z):
    if not hasattr(scaler, "inverse_transform"):
        return "no inverse"
    return f"{np.max(np.abs(scaler.inverse_transform(Z) - X) / np.abs(X).max(axis=0)):.0e}"


def report(title, X, y, device):
    line = "{:<13}{:<9}{:>9}{:>10}{:>13}{:>15}".format
    print(f"\n{title}: {X.shape[0]} rows, {X.shape[1]} features")
    print(line("scaler", "backend", "lowest", "highest", "round trip", "5-NN accuracy"))
    print(line("unscaled", "", f"{X.min():.2f}", f"{X.max():.2f}", "", f"{accuracy(X, y):.4f}"))
    for name, scaler in scalers(device).items():
        Z = scaler.fit_transform(X)
        error, score = round_trip_error(scaler, X, Z), accuracy(X, y, scaler)
        print(
            line(name, scaler.backend_, f"{Z.min():.2f}", f"{Z.max():.2f}", error, f"{score:.4f}")
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", choices=["auto", *PLACES], default="auto")
    place = choose(parser.parse_args().on)
    if place == "emulator":
        import_module("tests.emulator.fake_device")
    print(f"Running {PLACES[place]}.", flush=True)
    # Data this small would stay on the CPU by default, so ask for the GPU.
    device = "cpu" if place == "cpu" else "cuda"
    gs.show_config()
    report("Wine", *load_wine(return_X_y=True), device)
    report("Breast cancer", *load_breast_cancer(return_X_y=True), device)


if __name__ == "__main__":
    main()
