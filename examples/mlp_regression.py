"""An MLP that takes raw skewed features and predicts a skewed target in its own units.

It predicts a tumour's worst area from the 20 mean and error measurements in scikit-learn's
breast-cancer data. Both scalers are layers, so one checkpoint holds the whole model.

    python examples/mlp_regression.py             # train, save, and reload in a fresh process
    python examples/mlp_regression.py MODEL.pt    # score a saved model
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import gpuscale as gs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_data() -> list[Tensor]:
    """X_train, X_test, y_train, y_test."""
    data = load_breast_cancer()
    X, y = data.data[:, :20], data.data[:, data.feature_names == "worst area"]
    parts = train_test_split(X, y, random_state=0)
    return [torch.tensor(part, dtype=torch.float32, device=DEVICE) for part in parts]


def build_model(features: gs.PowerTransformer, target: gs.RobustScaler) -> nn.Sequential:
    """The scalers may be unfitted, if a checkpoint is loaded afterwards."""
    mlp = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1))
    return nn.Sequential(features.to_torch(), mlp, target.to_torch(invert=True)).to(DEVICE)


def train(X: Tensor, y: Tensor) -> nn.Sequential:
    torch.manual_seed(0)
    features, target = gs.PowerTransformer().fit(X), gs.RobustScaler().fit(y)
    model = build_model(features, target)
    # The loss is taken on the scaled target, so training leaves out the last layer.
    scaled_model, scaled_y = model[:-1], target.transform(y)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=1.0)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.smooth_l1_loss(scaled_model(X), scaled_y).backward()
        optimizer.step()
    return model


def report(label: str, predicted: Tensor, y: Tensor) -> None:
    print(f"{label}: mean absolute error {(predicted - y).abs().mean().item():.2f}", flush=True)


def main() -> None:
    X_train, X_test, y_train, y_test = load_data()
    if len(sys.argv) > 1:
        model = build_model(gs.PowerTransformer(), gs.RobustScaler())
        model.load_state_dict(torch.load(sys.argv[1], map_location=DEVICE))
        report("reloaded", model(X_test), y_test)
        return
    model = train(X_train, y_train)
    report("the median", y_train.median(), y_test)
    report("trained", model(X_test), y_test)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.pt"
        torch.save(model.state_dict(), path)
        subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    main()
