"""NumPy in place of CuPy's Thrust sorts, which ship as compiled device code."""

import ctypes
import math

import numpy as np


def _view(address, dtype, shape):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def sort(dtype, data, _keys, shape):
    _view(data, dtype, shape).sort()


def argsort(dtype, indices, data, _keys, shape):
    _view(indices, np.intp, shape)[...] = _view(data, dtype, shape).argsort(kind="stable")


def lexsort(dtype, indices, keys, key_count, length):
    _view(indices, np.intp, (length,))[...] = np.lexsort(_view(keys, dtype, (key_count, length)))
