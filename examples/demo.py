"""Every scaler on two real data sets, and what scaling does for a nearest-neighbour classifier."""

import numpy as np
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import gpuscale as gs


def scalers(device):
    return {
        "min-max": gs.MinMaxScaler(device=device),
        "max-abs": gs.MaxAbsScaler(device=device),
        "standard": gs.StandardScaler(device=device),
        "robust": gs.RobustScaler(device=device),
        "MAD": gs.MADScaler(device=device),
        "L2 norm": gs.Normalizer(device=device),
        "log": gs.LogTransformer(device=device),
        # Breast-cancer has zeros, which Box-Cox takes only with an offset.
        "Box-Cox": gs.PowerTransformer(method="box-cox", offset="auto", device=device),
        "Yeo-Johnson": gs.PowerTransformer(device=device),
        "quantile": gs.QuantileTransformer(n_quantiles=100, device=device),
    }


def choose_device():
    """Data this small would stay on the CPU by default, so ask for the GPU."""
    try:
        gs.MaxAbsScaler(device="cuda").fit([[1.0]])
    except RuntimeError:
        return "cpu"
    return "cuda"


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
    gs.show_config()
    device = choose_device()
    report("Wine", *load_wine(return_X_y=True), device)
    report("Breast cancer", *load_breast_cancer(return_X_y=True), device)


if __name__ == "__main__":
    main()
