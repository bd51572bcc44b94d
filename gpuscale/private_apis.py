"""Every private name of scikit-learn's and SciPy's that we use, since any release may move one."""

from scipy.sparse._sparsetools import csr_matmat_maxnnz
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
    "csr_matmat_maxnnz",
    "validate_parameter_constraints",
]
