"""Forecast Seattle's hourly temperature a day ahead, with and without the window scaler.

The network learns from January to April 2010, and is tested on the summer, which is warmer than
anything that it has seen. The readings are NOAA's, from `pip install vega-datasets`.
"""

import torch
from vega_datasets import local_data

from gpuscale.nn import WindowScaler

PAST, FUTURE, MONTH = 96, 24, 730


class Forecaster(torch.nn.Module):
    def __init__(self, norm: WindowScaler | None) -> None:
        super().__init__()
        self.norm = norm
        self.network = torch.nn.Sequential(
            torch.nn.Linear(PAST, 64), torch.nn.ReLU(), torch.nn.Linear(64, FUTURE)
        )

    def forward(self, past: torch.Tensor) -> torch.Tensor:
        if self.norm is None:
            return self.network(past)
        z, stats = self.norm(past)
        return self.norm.inverse(self.network(z), stats)


def error_of(model: Forecaster, windows: torch.Tensor) -> torch.Tensor:
    return (model(windows[:, :PAST]) - windows[:, PAST:]).abs().mean()


def train(model: Forecaster, windows: torch.Tensor, steps: int = 600) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        error_of(model, windows[torch.randint(len(windows), (64,))]).backward()
        optimizer.step()
        schedule.step()


def main() -> None:
    degrees = torch.tensor(local_data.seattle_temps()["temp"].to_list())
    # Both models get the series standardised by the training months, as is usual.
    deviation, mean = torch.std_mean(degrees[: 4 * MONTH])
    series = (degrees - mean) / deviation
    training = series[: 4 * MONTH].unfold(0, PAST + FUTURE, 1)
    summer = series[5 * MONTH : 8 * MONTH].unfold(0, PAST + FUTURE, 1)
    for name, norm in [("without", None), ("with", WindowScaler("standard"))]:
        torch.manual_seed(0)
        model = Forecaster(norm)
        train(model, training)
        error = error_of(model, summer).item() * deviation
        print(f"{name} the window scaler: mean absolute error {error:.2f} F")


if __name__ == "__main__":
    main()
