"""NumPy in place of CuPy's Thrust sorts, which ship as compiled device code."""

import ctypes
import math

import numpy as np


def _view(address, dtype, shape):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def _order(values, descending):
    if descending:
        raise NotImplementedError("The emulator sorts in ascending order only.")
    return values.argsort(kind="stable")


def sort(dtype, data, _keys, shape, descending=False):
    values = _view(data, dtype, shape)
    values[...] = np.take_along_axis(values, _order(values, descending), -1)


def argsort(dtype, indices, data, _keys, shape, descending=False):
    _view(indices, np.intp, shape)[...] = _order(_view(data, dtype, shape), descending)


def lexsort(dtype, indices, keys, key_count, length):
    _view(indices, np.intp, (length,))[...] = np.lexsort(_view(keys, dtype, (key_count, length)))
