"""Scalers as torch modules. This package imports torch; `scaler.to_torch()` is the way in."""

from gpuscale.nn.layer import ScalerLayer

__all__ = ["ScalerLayer"]
