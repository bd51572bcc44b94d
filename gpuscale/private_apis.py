"""Every private name of scikit-learn's and SciPy's that we use, since any release may move one."""

from typing import Any

from scipy.sparse._sparsetools import csr_count_blocks, csr_matmat_maxnnz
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
    "csr_matmat_maxnnz",
    "validate_parameter_constraints",
]

OUTPUT_CONFIG = "_sklearn_output_config"
"""The attribute in which `set_output` keeps {"transform": library}."""
METADATA_REQUEST = "_metadata_request"
POWER_SCALER = "_scaler"
"""The StandardScaler inside a fitted PowerTransformer."""


def output_setting(estimator: Any) -> str | None:
    """What `set_output` was given, if it was called."""
    config = estimator.__dict__.get(OUTPUT_CONFIG)
    return config["transform"] if config else None


def has_callbacks(estimator: Any) -> bool:
    return hasattr(estimator, "_skl_callbacks")


def input_positions(columns: Any) -> dict[str, list[int]]:
    """The input columns of each step of a fitted ColumnTransformer, "remainder" included."""
    return dict(columns._transformer_to_input_indices)
