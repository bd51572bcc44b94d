"""What a job costs for each byte of its input."""

from enum import Enum


class Cost(Enum):
    """How hard a job is per byte, which decides whether a trip to the GPU pays."""

    LIGHT = "min-max, max-abs, standard and unit norm; affine transforms"
    LOGARITHM = "log and power transforms"
    SELECTION = "robust and MAD fits"
    HEAVY = "power and quantile fits; quantile transforms"
