"""Every private name of scikit-learn's and SciPy's that we use, since any release may move one."""

from typing import Any

from scipy.sparse._sparsetools import csr_count_blocks
from sklearn.utils._param_validation import (
    Interval,
    InvalidParameterError,
    Options,
    StrOptions,
    validate_parameter_constraints,
)

__all__ = [
    "Interval",
    "InvalidParameterError",
    "Options",
    "StrOptions",
    "csr_count_blocks",
    "input_positions",
    "validate_parameter_constraints",
]


def input_positions(columns: Any) -> dict[str, list[int]]:
    """The input columns of each step of a fitted ColumnTransformer, "remainder" included."""
    return dict(columns._transformer_to_input_indices)
