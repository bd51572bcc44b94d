"""From a scaler to the JSON object of its file, and back."""

from collections.abc import Collection
from typing import Any

import numpy as np
from sklearn import config_context

from gpuscale.inputs.readers import host_array
from gpuscale.io.schema import COMMON_PARAMETERS, PAIR_PARAMETERS, SCHEMAS, Schema, Values
from gpuscale.scalers.base import Transformer
from gpuscale.scalers.features import column_names
from gpuscale.scalers.stored import COUNT, Field

FORMAT = "gpuscale"
VERSION = 1

_KEYS = ("format", "version", "scaler", "parameters", "output", "backend", "features", "fitted")
_NAME_LISTS = {"names": "feature_names_in_", "frame_columns": "_frame_columns"}


def describe(scaler: Transformer) -> Values:
    """The document of a fitted scaler. Its numeric fields are NumPy arrays."""
    name, state = type(scaler).__name__, vars(scaler)
    if name not in SCHEMAS or type(scaler) is not SCHEMAS[name].scaler:
        raise TypeError(f"{name} is a subclass, and a file holds no code: use pickle instead.")
    schema = SCHEMAS[name]
    scaler._map()  # Raises unless the scaler is fitted and its attributes agree.
    extracted = schema.extract(scaler)
    return {
        "format": FORMAT,
        "version": VERSION,
        "scaler": name,
        "parameters": {key: _plain(state[key]) for key in schema.parameters + COMMON_PARAMETERS},
        "output": state.get("_sklearn_output_config", {}).get("transform"),
        "backend": state.get("backend_"),
        "features": {
            "count": _plain(scaler._width()),
            **{key: _plain(state.get(attribute)) for key, attribute in _NAME_LISTS.items()},
        },
        "fitted": {
            key: _attribute(scaler, field) if field.attribute else extracted.get(key)
            for key, field in schema.fields.items()
        },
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


def _attribute(scaler: Transformer, field: Field) -> Any:
    name = str(field.attribute)
    value = vars(scaler).get(name)
    if value is None or field.is_table:
        return value
    if field.range is COUNT:
        return host_array(value) if np.ndim(value) else _plain(value)
    return scaler._vector(name)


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
    schema = SCHEMAS[_choice(document, "scaler", list(SCHEMAS))]
    scaler = _with_parameters(schema, document["parameters"])
    if output := _choice(document, "output", [None, "default", "pandas", "polars"]):
        scaler.set_output(transform=output)
    if backend := _choice(document, "backend", [None, "cpu", "cuda"]):
        scaler.backend_ = backend
    _restore_features(scaler, document["features"])
    _restore_fit(scaler, schema, document["fitted"])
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


def _with_parameters(schema: Schema, given: Any) -> Transformer:
    _require_keys(given, schema.parameters + COMMON_PARAMETERS, "'parameters'")
    pairs = {key: tuple(given[key]) for key in PAIR_PARAMETERS if isinstance(given.get(key), list)}
    scaler = schema.scaler(**given | pairs)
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


def _restore_fit(scaler: Transformer, schema: Schema, fitted: Any) -> None:
    _require_keys(fitted, schema.fields, "'fitted'")
    values: Values = dict.fromkeys(schema.fields)
    for name, field in schema.fields.items():
        if fitted[name] is not None:
            values[name] = field.parse(name, fitted[name], scaler.n_features_in_)
            if field.attribute:
                setattr(scaler, field.attribute, values[name])
        elif getattr(scaler, field.needed) if isinstance(field.needed, str) else field.needed:
            raise ValueError(f"{name!r} is null, but the scaler needs it")
    for name, field in schema.fields.items():
        value, other = values[name], values.get(field.nan_only_with or "")
        if value is not None and other is not None and (np.isnan(value) > np.isnan(other)).any():
            raise ValueError(f"{name!r} is NaN where {field.nan_only_with!r} is not")
    with np.errstate(all="ignore"):
        schema.restore(scaler, values)
