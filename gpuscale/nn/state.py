"""A map as float64 tensors, one for each field, which any checkpoint format can hold."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuscale.maps import Affine, Log, Map, Power, Quantile, UnitNorm

_NORMS = ("max", "l1", "l2")

_Codec = tuple[Callable[[Any], Any], Callable[[Tensor], Any]]
_NUMBERS: _Codec = (
    lambda value: value,
    lambda tensor: tensor.numpy() if tensor.ndim else tensor.item(),
)
_CODECS: dict[str, _Codec] = {
    "clip": (lambda clip: clip or (), lambda tensor: tuple(tensor.tolist()) or None),
    "norm": (_NORMS.index, lambda tensor: _NORMS[round(tensor.item())]),
    "normal": (float, bool),
    "steep": (float, bool),
}


def _field_names(kind: type[Map]) -> list[str]:
    skipped = {"inverse", "soft_clip", "limits", "rounded_zero", "" if kind is Affine else "clip"}
    return [field.name for field in fields(kind) if field.init and field.name not in skipped]


def stored_names(kind: type[Map] | None) -> list[str]:
    return ["n_features", *(_field_names(kind) if kind else [])]


def kind_of(names: Collection[str]) -> type[Map] | None:
    """The kind of map that is stored under just these names."""
    kinds = (Affine, Log, Power, Quantile, UnitNorm)
    return next((kind for kind in kinds if set(stored_names(kind)) == set(names)), None)


def encode(map: Map, n_features: int) -> dict[str, Tensor]:
    values = {"n_features": n_features} | {
        name: getattr(map, name) for name in _field_names(type(map))
    }
    return {
        name: torch.from_numpy(np.array(_CODECS.get(name, _NUMBERS)[0](value), float, order="C"))
        for name, value in values.items()
    }


def decode(tensors: Mapping[str, Tensor], inverse: bool) -> Map:
    """The map shares the memory of the tensors, which are on the CPU."""
    kind = kind_of(tensors)
    assert kind is not None
    values = {name: _CODECS.get(name, _NUMBERS)[1](tensors[name]) for name in _field_names(kind)}
    return kind(**values, inverse=inverse)


def widths(tensors: Mapping[str, Tensor]) -> set[int]:
    """The feature counts that the values imply: one, unless they have been tampered with."""
    arrays = (tensor for name, tensor in tensors.items() if tensor.ndim and name not in _CODECS)
    return {round(tensors["n_features"].item()), *(array.shape[-1] for array in arrays)}


def same(tensors: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    return tensors.keys() == others.keys() and all(
        np.array_equal(tensor.numpy(), others[name].numpy(), equal_nan=True)
        for name, tensor in tensors.items()
    )
