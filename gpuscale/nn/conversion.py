"""Walks a Pipeline or a ColumnTransformer, and makes a layer of each step."""

from typing import Any, cast

from sklearn import preprocessing
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline

import gpuscale
from gpuscale.interop.from_sklearn import from_sklearn
from gpuscale.nn.base import ScalingModule
from gpuscale.nn.composite import Branch, ColumnsLayer, PipelineLayer
from gpuscale.private_apis import input_positions
from gpuscale.scalers.base import Scaler, Transformer


def layer_of(step: Any, invert: bool, path: tuple[str, ...] = ()) -> ScalingModule:
    """`path` has the names that lead to the step."""
    if isinstance(step, Pipeline):
        steps = [layer_of(each, invert, (*path, name)) for name, each in step.steps]
        return PipelineLayer(steps, invert)
    if isinstance(step, ColumnTransformer):
        return _columns_layer(step, invert, path)
    if _passes_through(step):
        return PipelineLayer([], invert)
    if not path and _makes_own_layer(step):
        return cast(ScalingModule, step.to_torch(invert))
    scaler = _own_counterpart(step)
    # A subclass's own `transform` is not in the map.
    if not isinstance(scaler, Transformer) or type(scaler).transform is not Transformer.transform:
        raise TypeError(
            f"to_torch cannot take {_named(step, path)}. It takes gpuscale's and scikit-learn's "
            "scalers, and a Pipeline or ColumnTransformer of them. To leave out a pipeline's last "
            "step, pass pipeline[:-1]."
        )
    if invert and not isinstance(scaler, Scaler):
        raise ValueError(f"to_torch cannot invert {_named(step, path)}, which has no inverse.")
    layer = scaler.to_torch(invert)
    layer.takes_whole_frame = bool(path)
    return layer


def _makes_own_layer(step: Any) -> bool:
    """As a GroupScaler does, whose layer takes a second argument and so cannot be a step."""
    is_other = isinstance(step, BaseEstimator) and not isinstance(step, Transformer)
    return is_other and hasattr(step, "to_torch")


def _passes_through(step: Any) -> bool:
    """A fitted ColumnTransformer has a FunctionTransformer in place of "passthrough"."""
    if type(step) is preprocessing.FunctionTransformer:
        return step.func is None and step.inverse_func is None
    return step is None or (isinstance(step, str) and step == "passthrough")


def _own_counterpart(step: Any) -> Any:
    """gpuscale's scaler in place of scikit-learn's. Any other step stays as it is."""
    name = type(step).__name__
    if type(step) is not getattr(preprocessing, name, None) or not hasattr(gpuscale, name):
        return step
    try:
        return from_sklearn(step)
    except NotFittedError:
        return getattr(gpuscale, name)(**step.get_params())


def _columns_layer(whole: Any, invert: bool, path: tuple[str, ...]) -> ColumnsLayer:
    # The parameters alone decide the branches, so an unfitted one can load a checkpoint.
    steps = {name: step for name, step, _ in whole.transformers} | {"remainder": whole.remainder}
    steps |= {name: step for name, step, _ in getattr(whole, "transformers_", ())}
    is_fitted = hasattr(whole, "transformers_")
    positions = input_positions(whole) if is_fitted else {}
    branches, readers = [], dict[int, list[str]]()
    for name, step in steps.items():
        if isinstance(step, str) and step == "drop":
            continue
        columns = [int(column) for column in positions.get(name, ())]
        weight = (whole.transformer_weights or {}).get(name)
        if invert and columns and weight == 0:
            raise ValueError(
                f"to_torch cannot invert {_named(step, (*path, name))}: its weight is 0."
            )
        try:
            layer = layer_of(step, invert, (*path, name))
        except (TypeError, ValueError):
            if columns or not is_fitted:
                raise
            layer = PipelineLayer([], invert)  # Without columns, it never runs.
        branches.append(Branch(layer, columns, None if weight is None else float(weight)))
        for column in columns:
            readers.setdefault(column, []).append(name)
    width = whole.n_features_in_ if is_fitted else 0
    for column in range(width if invert else 0):
        if len(names := readers.get(column, [])) != 1:
            label = getattr(whole, "feature_names_in_", range(width))[column]
            dropper = [name for name, dropped in positions.items() if column in dropped]
            fate = f"goes to each of {names}" if names else f"is dropped by {dropper[0]!r}"
            raise ValueError(
                f"to_torch cannot invert {_named(whole, path)}: the column {label!r} {fate}."
            )
    return ColumnsLayer(branches, width, invert)


def _named(step: Any, path: tuple[str, ...]) -> str:
    kind = type(step).__name__
    return f"the step {'__'.join(path)!r} ({kind})" if path else f"this {kind}"
