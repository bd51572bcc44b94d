"""From a scaler to the JSON object of its file, and back."""

import inspect
from collections.abc import Collection
from typing import Any

import numpy as np
from sklearn import config_context

import gpuscale
from gpuscale.scalers.base import Transformer
from gpuscale.scalers.features import column_names
from gpuscale.scalers.stored import Stored, Values, require

FORMAT = "gpuscale"
VERSION = 1

_KEYS = ("format", "version", "scaler", "parameters", "output", "backend", "features", "fitted")
_NAME_LISTS = {"names": "feature_names_in_", "frame_columns": "_frame_columns"}


def _exported_scalers() -> dict[str, type[Transformer]]:
    exports = {name: getattr(gpuscale, name) for name in gpuscale.__all__}
    return {
        name: kind
        for name, kind in exports.items()
        if isinstance(kind, type) and issubclass(kind, Stored)
    }


def describe(scaler: Transformer) -> Values:
    """The document of a fitted scaler. Its numeric fields are NumPy arrays."""
    name, state = type(scaler).__name__, vars(scaler)
    if type(scaler) is not _exported_scalers().get(name):
        raise TypeError(f"{name} is a subclass, and a file holds no code: use pickle instead.")
    fitted = dict.fromkeys(scaler._fields) | scaler._extract()
    for key, field in scaler._fields.items():
        if field.attribute and state.get(field.attribute) is not None:
            fitted[key] = field.read(scaler, field.attribute)
    return {
        "format": FORMAT,
        "version": VERSION,
        "scaler": name,
        "parameters": {key: _plain(value) for key, value in scaler.get_params(deep=False).items()},
        "output": state.get("_sklearn_output_config", {}).get("transform"),
        "backend": state.get("backend_"),
        "features": {
            "count": _plain(scaler._width()),
            **{key: _plain(state.get(attribute)) for key, attribute in _NAME_LISTS.items()},
        },
        "fitted": fitted,
    }


def _plain(value: Any) -> Any:
    """A parameter or a list of names as JSON values."""
    if isinstance(value, np.random.RandomState):
        return None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Collection):
        return [_plain(item) for item in value]
    raise ValueError(f"JSON cannot hold {value!r}: use numbers, and strings for names")


def rebuild(document: Any) -> Transformer:
    """The scaler that a document describes, once all of it has been checked."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"it is not a {FORMAT} file")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"'version' must be a positive integer, not {version!r:.40}")
    if version > VERSION:
        raise ValueError(
            f"its format version {version} is newer than this release reads ({VERSION}): upgrade "
            "gpuscale"
        )
    _require_keys(document, _KEYS, "it")
    kinds = _exported_scalers()
    scaler = _with_parameters(
        kinds[_choice(document, "scaler", list(kinds))], document["parameters"]
    )
    if output := _choice(document, "output", [None, "default", "pandas", "polars"]):
        scaler.set_output(transform=output)
    if backend := _choice(document, "backend", [None, "cpu", "cuda"]):
        scaler.backend_ = backend
    _restore_features(scaler, document["features"])
    _restore_fit(scaler, document["fitted"])
    return scaler


def _require_keys(value: Any, keys: Collection[str], subject: str) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{subject} must be an object")
    if missing := [key for key in keys if key not in value]:
        raise ValueError(f"{subject} lacks {missing}")
    if unknown := [key for key in value if key not in keys]:
        raise ValueError(f"{subject} has unknown keys: {unknown!r:.200}")


def _choice(document: Values, key: str, options: list[Any]) -> Any:
    if document[key] not in options:
        raise ValueError(f"{key!r} must be one of {options}, not {document[key]!r:.40}")
    return document[key]


def _with_parameters(kind: type[Transformer], given: Any) -> Transformer:
    _require_keys(given, inspect.signature(kind).parameters, "'parameters'")
    pairs = {
        name: tuple(value)
        for name, value in given.items()
        if isinstance(value, list) and tuple in kind._parameter_constraints.get(name, ())
    }
    scaler = kind(**given | pairs)
    with config_context(skip_parameter_validation=False):
        scaler._validate_params()
    _require_names(scaler.columns, "columns", (str, int))
    return scaler


def _require_names(names: Any, key: str, types: tuple[type, ...]) -> None:
    if names is not None and not (
        isinstance(names, list) and all(isinstance(name, types) for name in names)
    ):
        raise ValueError(f"{key!r} must be a list of {' or '.join(t.__name__ for t in types)}")


def _restore_features(scaler: Transformer, features: Any) -> None:
    _require_keys(features, ("count", *_NAME_LISTS), "'features'")
    count, names, frame_columns = (features[key] for key in ("count", *_NAME_LISTS))
    _require_names(names, "names", (str,))
    _require_names(frame_columns, "frame_columns", (str, int))
    if count is None and not scaler.__sklearn_tags__().requires_fit:
        return
    if type(count) is not int or count < 1:
        raise ValueError(f"the feature count must be a positive integer, not {count!r:.40}")
    columns = column_names(scaler.columns)
    for key, listed in (("names", names), ("columns", columns)):
        if listed is not None and len(listed) != count:
            raise ValueError(f"{key!r} has {len(listed)} entries for {count} features")
    if columns and names and list(columns) != names:
        raise ValueError("'columns' and 'names' differ")
    scaler.n_features_in_ = count
    for key, attribute in _NAME_LISTS.items():
        if features[key] is not None:
            setattr(scaler, attribute, np.array(features[key], dtype=object))


def _restore_fit(scaler: Transformer, fitted: Any) -> None:
    _require_keys(fitted, scaler._fields, "'fitted'")
    values: Values = dict.fromkeys(scaler._fields)
    for name, field in scaler._fields.items():
        is_optional = isinstance(field.needed, str)
        if fitted[name] is not None:
            values[name] = field.parse(name, fitted[name], scaler.n_features_in_)
        elif getattr(scaler, str(field.needed)) if is_optional else field.needed:
            raise ValueError(f"{name!r} is null, but the scaler needs it")
        # As in scikit-learn, the attribute of an option that is switched off is None.
        if field.attribute and (values[name] is not None or is_optional):
            setattr(scaler, field.attribute, values[name])
    for name, field in scaler._fields.items():
        value, other = values[name], values.get(field.nan_only_with or "")
        if value is not None and other is not None:
            rule = f"{name!r} is NaN where {field.nan_only_with!r} is not"
            require(np.isnan(value) <= np.isnan(other), rule)
    with np.errstate(all="ignore"):
        scaler._restore(values)
