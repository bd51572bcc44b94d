"""Per-channel statistics of uint8 images, and a layer that standardises them for a network.

The images are 64 x 64 tiles of the two photographs that ship with scikit-learn, which needs
Pillow to read them.

    python examples/image_channels.py
"""

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader

import gpuscale as gs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load_tiles() -> torch.Tensor:
    """uint8, as (images, channels, height, width)."""
    photographs = torch.from_numpy(np.stack(load_sample_images().images))
    return photographs.unfold(1, 64, 64).unfold(2, 64, 64).reshape(-1, 3, 64, 64)


def show(label: str, values: np.ndarray | torch.Tensor) -> None:
    print(f"{label:<28}", *(f"{value:z8.3f}" for value in values.tolist()))


def main() -> None:
    tiles = load_tiles()
    images = tiles.to(DEVICE)
    scaler = gs.StandardScaler(channel_axis=1).fit(images)
    print(f"{tuple(images.shape)} {images.dtype}, fitted on {scaler.backend_}")
    show("mean", scaler.mean_)
    show("deviation", scaler.scale_)

    # A data set too large for memory gives the same answer batch by batch.
    loader = DataLoader(tiles, batch_size=16)
    show("deviation, fit_batches", gs.StandardScaler(channel_axis=1).fit_batches(loader).scale_)
    # The common recipe of averaging each batch's deviation does not.
    deviations = torch.stack([batch.float().std((0, 2, 3)) for batch in loader])
    show("average of batch deviations", deviations.mean(0))

    scaled = scaler.to_torch().to(DEVICE)(images)
    print(f"the layer gives {scaled.dtype}")
    show("scaled mean", scaled.mean((0, 2, 3)))
    show("scaled deviation", scaled.std((0, 2, 3)))


if __name__ == "__main__":
    main()
