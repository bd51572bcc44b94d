"""Every private name of scikit-learn's and SciPy's that we use, since any release may move one."""

from scipy.sparse._sparsetools import csr_matmat_maxnnz
from sklearn.externals import array_api_compat as array_api
from sklearn.utils._param_validation import (
    Interval,
    InvalidParameterError,
    Options,
    StrOptions,
    validate_parameter_constraints,
)
from sklearn.utils._set_output import _get_output_config, _wrap_data_with_container

__all__ = [
    "Interval",
    "InvalidParameterError",
    "Options",
    "StrOptions",
    "_get_output_config",
    "_wrap_data_with_container",
    "array_api",
    "csr_matmat_maxnnz",
    "validate_parameter_constraints",
]
