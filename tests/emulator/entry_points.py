"""Replace functions of a Cython module, for its callers in Cython too.

A module that cimports another copies C function pointers out of its `__pyx_capi__` table when it
is imported. So each entry is pointed at a C trampoline that calls the Python replacement; a
ctypes callback would swallow exceptions.
"""

import ctypes
import re
import sysconfig

from tests.emulator import toolchain

_TRAMPOLINE = """
PyObject* target_{name};
extern "C" {result} call_{name}({parameters}) {{
  return convert<{result}>(PyObject_CallFunction(target_{name}, "({codes})"{arguments}));
}}
"""

_PREAMBLE = """
#include <Python.h>
template <class T> T convert(PyObject* result) {
  if (!result) return sizeof(T) == sizeof(int) ? -1 : 0;  // what CuPy declares as `except?`
  T value = PyLong_AsLongLong(result);
  Py_DECREF(result);
  return value;
}
template <> PyObject* convert(PyObject* result) { return result; }
"""

_api = ctypes.PyDLL(None)
_api.PyCapsule_GetName.restype = ctypes.c_char_p


def _c_type(declared):
    return "PyObject*" if "*" in declared else declared.replace("cudaMemcpyKind", "int")


def _trampoline(name, capsule):
    signature = _api.PyCapsule_GetName(ctypes.py_object(capsule)).decode()
    result, declared = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
    # Cython's own parameters come last, and can be left unread.
    types = [_c_type(c) for c in declared.split(", ") if c != "void" and "__pyx_" not in c]
    return _TRAMPOLINE.format(
        name=name,
        result=_c_type(result),
        parameters=", ".join(f"{c} a{i}" for i, c in enumerate(types)),
        codes="".join("O" if "*" in c else "L" for c in types),
        arguments="".join(f", ({c if '*' in c else 'long long'})a{i}" for i, c in enumerate(types)),
    )


def replace(module, functions):
    capsules = {name: module.__pyx_capi__[name] for name in functions}
    source = _PREAMBLE + "".join(_trampoline(*entry) for entry in capsules.items())
    library = ctypes.CDLL(toolchain.shared_library(source, (f"-I{sysconfig.get_path('include')}",)))
    for name, function in functions.items():
        _api.Py_IncRef(ctypes.py_object(function))  # CuPy frees memory while Python shuts down
        ctypes.c_void_p.in_dll(library, f"target_{name}").value = id(function)
        _api.PyCapsule_SetPointer(ctypes.py_object(capsules[name]), library[f"call_{name}"])
        setattr(module, name, function)
