"""Sample weights."""

import numpy as np

from gpuscale.backends.arrays import beside
from gpuscale.typing import Array


def read_weights(weights: Array | float, n_samples: int) -> Array:
    """Checked float64 weights of shape (n_samples,), left on the host or GPU that holds them."""
    if np.isscalar(weights):
        weights = np.full(n_samples, weights)
    shape = np.shape(weights)
    if len(shape) != 1:
        raise ValueError(f"Sample weights must be 1D array or scalar, got {len(shape)}D array.")
    if shape != (n_samples,):
        raise ValueError(f"sample_weight.shape == {shape}, expected {(n_samples,)}!")
    with beside(weights):
        weights = weights.astype(np.float64, copy=False)
        lowest, highest = float(weights.min()), float(weights.max())
    if not np.isfinite([lowest, highest]).all():
        raise ValueError("Input sample_weight contains NaN or infinity.")
    if lowest < 0:
        raise ValueError("Negative values in data passed to `sample_weight`: weights count rows.")
    if highest == 0:
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights
