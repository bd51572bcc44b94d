"""Keeps arithmetic on a table out of an exported graph.

A formula rounds and combines its float64 rows before they meet x. The ONNX exporter folds such
steps only for small tensors, and would leave float64 in a graph that is meant to be float32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


@contextmanager
def outside_the_trace() -> Iterator[None]:
    """Operators run on real values, unseen by the exporter."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class Constant(Tensor):
    """Operators on constants alone run at once. Only one that meets another tensor is traced."""

    @classmethod
    def of(cls, values: np.ndarray) -> Tensor:
        with outside_the_trace():
            return torch.from_numpy(values.copy()).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        traced = next((each for each in tensors if not isinstance(each, cls)), None)
        if traced is None:
            with outside_the_trace():
                result = function(*args, **kwargs or {})
                return tree_map_only(Tensor, lambda each: each.as_subclass(cls), result)

        def lift(constant: Tensor) -> Tensor:
            return torch.tensor(constant.numpy(), device=traced.device)

        args, kwargs = tree_map_only(cls, lift, (args, kwargs or {}))
        return function(*args, **kwargs)
