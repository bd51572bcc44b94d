"""A scaler as a frozen `torch.nn.Module`."""

from collections.abc import Callable
from typing import Any, Self

import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor

from gpuscale.backends.torch import mapping
from gpuscale.backends.torch.bridge import float_dtype
from gpuscale.inputs.base import reshape_error
from gpuscale.inputs.dense import feature_axis
from gpuscale.maps import Map
from gpuscale.nn.eager import Plan, is_untraced, make_plan
from gpuscale.nn.statistics import Statistics
from gpuscale.scalers.base import Scaler, Transformer

HALVES = (torch.float16, torch.bfloat16)
MOST_PLANS = 256
"""Input shapes that a layer remembers, so that ever-changing shapes do not fill the memory."""


class ScalerLayer(torch.nn.Module):
    """Scales tensors as a scaler does. It has no parameters; `scaler.to_torch()` builds it.

    The output has the input's float dtype, or float32 for integers. After `.half()` or
    `.bfloat16()` it has that dtype instead, while statistics and arithmetic keep their precision.
    An inverting layer then gives at least float32, as under autocast: a target in its own units
    often overflows float16. Values outside the domain give NaN.

    Parameters
    ----------
    scaler : a gpuscale scaler
        Its statistics are copied. If it is unfitted, `load_state_dict` must supply them.
    invert : bool, default=False
        Whether to undo the scaling.

    Examples
    --------
    >>> import torch
    >>> from gpuscale import StandardScaler
    >>> saved = StandardScaler().fit(torch.tensor([1e5, 3e5])).to_torch().state_dict()
    >>> layer = StandardScaler().to_torch()
    >>> layer.load_state_dict(saved)
    <All keys matched successfully>
    >>> layer.half()(torch.tensor([2.5e5]))
    tensor([0.5000], dtype=torch.float16)
    """

    _modules: dict[str, Any]

    def __init__(self, scaler: Transformer, invert: bool = False) -> None:
        super().__init__()
        self.scaler_name = type(scaler).__name__
        if invert and not isinstance(scaler, Scaler):
            raise ValueError(f"{self.scaler_name} has no inverse, so invert must be False.")
        scaler._validate_params()
        self.invert = bool(invert)
        self.channel_axis = None if scaler.channel_axis is None else int(scaler.channel_axis)
        self._takes_vectors = scaler._takes_vectors
        self._half: torch.dtype | None = None
        try:
            statistics = Statistics(scaler._map(), scaler._width(), self.invert)
        except NotFittedError:
            statistics = Statistics(None, None, self.invert)
        # Under the scaler's name, so that another kind of scaler's checkpoint does not load.
        self.add_module(self.scaler_name, statistics)

    def forward(self, x: Tensor) -> Tensor:
        statistics = self._modules[self.scaler_name]
        if not torch.compiler.is_compiling() and is_untraced(x):
            statistics.notice_changes()
            if not (x.requires_grad and torch.is_grad_enabled()):
                autocast = self.invert and x.dtype in HALVES and _is_autocast(x)
                key = (x.shape, x.stride(), x.dtype, x.get_device(), autocast)
                plan: Plan | None = statistics.plans.get(key) or self._plan(statistics, x, key)
                if plan is not None:
                    return plan(x)
        map, axis, result = self._read(statistics, x)
        table = {row: getattr(statistics, name) for row, name in statistics.table_names.items()}
        return mapping.apply(map, table, x, axis, statistics.precisions[x.dtype]).to(result)

    def _plan(self, statistics: Statistics, x: Tensor, key: Any) -> Plan | None:
        map, axis, result = self._read(statistics, x)
        if len(statistics.plans) >= MOST_PLANS:
            statistics.plans.clear()
        plan = statistics.plans[key] = make_plan(map, x, axis, result)
        return plan

    def _read(self, statistics: Statistics, x: Tensor) -> tuple[Map, int, torch.dtype]:
        """Check a call. Returns the map, the axis of the features and the output's dtype."""
        name, width = self.scaler_name, statistics.width
        if statistics.map is None:
            raise NotFittedError(
                f"This {name} layer is not fitted yet: fit the scaler before to_torch(), or call "
                "load_state_dict()."
            )
        if not isinstance(x, Tensor):
            raise TypeError(f"The {name} layer takes a torch.Tensor, not {type(x).__name__}.")
        axis = feature_axis(x.ndim, self.channel_axis, name)
        if x.ndim == 1 and (width > 1 or not self._takes_vectors):
            raise reshape_error("1D")
        if x.ndim > 1 and width and x.shape[axis] != width:
            raise ValueError(
                f"X has {x.shape[axis]} features, but {name} is expecting {width} features "
                "as input."
            )
        if width and x.device != statistics.n_features.device:
            raise RuntimeError(
                f"The input is on {x.device}, but the {name} layer is on "
                f"{statistics.n_features.device}: move it with .to(device)."
            )
        return statistics.map, axis, self._result_dtype(x)

    def _result_dtype(self, x: Tensor) -> torch.dtype:
        own = float_dtype(x.dtype)
        if not self.invert:
            return self._half or own
        return torch.float32 if own in HALVES and (self._half or _is_autocast(x)) else own

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtype = fn(torch.empty(0, dtype=self._half or torch.float32, device="cpu")).dtype
        self._half = dtype if dtype in HALVES else None
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"invert={self.invert}, channel_axis={self.channel_axis}"


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
