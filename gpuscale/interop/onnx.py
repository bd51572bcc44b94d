"""A scaler's part of the graph that skl2onnx writes for a pipeline.

skl2onnx's own converters write it, from the scaler's counterpart in scikit-learn. The exception
is the power transform, which they compute in float32, where ordinary lambdas overflow or cancel.
"""

from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto
from skl2onnx import get_model_alias, update_registered_converter
from skl2onnx.algebra import onnx_ops
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType
from skl2onnx.operator_converters.common import concatenate_variables
from skl2onnx.shape_calculators.scaler import calculate_sklearn_scaler_output_shapes

from gpuscale.interop.to_sklearn import refuse_options, to_sklearn
from gpuscale.scalers.power import PowerTransformer

_OPTIONS = {"div": ["std", "div", "div_cast"]}
"""What skl2onnx lets users choose for scikit-learn's scalers."""
_BOUNDS = ("clip", "soft_clip")
_FLAT_RATE = 1e-8
"""Below this, a power is nearer to the logarithm than exp(rate * u) - 1 is to the power."""
_SATURATED = 1e9
"""At this many times its limit, a soft clip has reached it, and the square does not overflow."""


def register(kind: type) -> None:
    """skl2onnx takes options only for a class that it has on record."""
    alias = f"{kind.__module__}.{kind.__qualname__}"
    update_registered_converter(kind, alias, calculate_shape, convert, options=_OPTIONS)


def calculate_shape(operator: Any) -> None:
    calculate_sklearn_scaler_output_shapes(operator)


def convert(scope: Any, operator: Any, container: Any) -> None:
    scaler, output = operator.raw_operator, operator.outputs[0]
    is_double = isinstance(output.type, DoubleTensorType)
    node = partial(_node, container.target_opset)
    if isinstance(scaler, PowerTransformer):
        refuse_options(scaler, _BOUNDS)
        x = operator.inputs[0]
        if len(operator.inputs) > 1:
            x = concatenate_variables(scope, operator.inputs, container)
        z = _power(node, scaler._map(), node("Cast", x, to=TensorProto.DOUBLE))
        z = node("Cast", z, to=TensorProto.DOUBLE if is_double else TensorProto.FLOAT)
    else:
        theirs = to_sklearn(scaler, _BOUNDS)
        step = scope.declare_local_operator(get_model_alias(type(theirs)), theirs)
        kind = DoubleTensorType if is_double else FloatTensorType
        z = scope.declare_local_variable("scaled", kind(output.type.shape))
        step.inputs = operator.inputs
        step.outputs.append(z)
        if options := container.get_options(scaler):
            scope.add_options(id(theirs), options)
            container.add_options(id(theirs), options)
    z = _bounded(node, scaler._map(), z, np.float64 if is_double else np.float32)
    node("Identity", z, output_names=[output]).add_to(scope, container)


def _node(opset: int, name: str, *inputs: Any, **attributes: Any) -> Any:
    return getattr(onnx_ops, f"Onnx{name}")(*inputs, op_version=opset, **attributes)


def _power(node: Any, curve: Any, x: Any) -> Any:
    """The formula of `maps.Power`, in float64."""
    zero, one = np.zeros(1), np.ones(1)
    a = x if curve.sides == 1 else node("Abs", x)
    shifted = node("Add", node("Add", a, curve.offset), zero + curve.offset_low)
    base = (curve.anchor + curve.offset) + (curve.anchor_low + curve.offset_low)
    sides = []
    for side, rate in enumerate(curve.rate):
        u, is_flat = node("Log", node("Div", shifted, base[side])), abs(rate) < _FLAT_RATE
        rise = node("Sub", node("Exp", node("Mul", u, rate)), one)
        rise = node("Where", is_flat, u, node("Div", rise, np.where(is_flat, 1.0, rate)))
        sides.append(node("Add", node("Mul", rise, curve.gain[side]), curve.bias[side]))
    return sides[0] if curve.sides == 1 else node("Where", node("Less", x, zero), *sides[::-1])


def _bounded(node: Any, map: Any, z: Any, dtype: type) -> Any:
    """skl2onnx forgets the clip of `MaxAbsScaler`, so any map's clip is written here."""
    number = partial(np.array, dtype=dtype)
    if clip := getattr(map, "clip", None):
        return node("Clip", z, *(number(end) for end in clip))
    if limit := getattr(map, "soft_clip", None):
        ratio = node("Clip", node("Div", z, number(limit)), number(-_SATURATED), number(_SATURATED))
        length = node("Sqrt", node("Add", node("Mul", ratio, ratio), number(1)))
        return node("Mul", node("Div", ratio, length), number(limit))
    return z
