"""A scaler as a frozen `torch.nn.Module`."""

from functools import partial
from operator import attrgetter
from typing import Any

import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor

from gpuscale.backends.torch import mapping
from gpuscale.backends.torch.ops import is_untraced
from gpuscale.backends.torch.sweeps import Route
from gpuscale.errors import wrong_width
from gpuscale.inputs.base import reshape_error
from gpuscale.inputs.dense import feature_axis
from gpuscale.nn import state
from gpuscale.nn.base import HALVES, ScalingModule, is_autocast
from gpuscale.nn.eager import EagerCalls
from gpuscale.nn.statistics import Statistics
from gpuscale.scalers.base import Scaler, Transformer

_requires_grad = attrgetter("requires_grad")


class ScalerLayer(ScalingModule):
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

    takes_whole_frame = False
    """Whether input is known to be in the fitted frame's order, as within a pipeline."""

    def __init__(self, scaler: Transformer, invert: bool = False) -> None:
        super().__init__(type(scaler).__name__, invert)
        if invert and not isinstance(scaler, Scaler):
            raise ValueError(f"{self.scaler_name} has no inverse, so invert must be False.")
        scaler._validate_params()
        self.channel_axis = None if scaler.channel_axis is None else int(scaler.channel_axis)
        self._takes_vectors = scaler._takes_vectors
        capacity = int(getattr(scaler, "n_quantiles", 0))
        try:
            rows = state.encode(scaler._map(), scaler._width() or 0, capacity)
            rows |= state.encode_order(scaler._column_order())
        except NotFittedError:
            rows = state.UNFITTED
        if scaler.columns is not None and not rows["n_features"]:
            rows = state.UNFITTED  # Even a normalizer needs a fit to find its columns.
        # Under the scaler's name, so that another kind of scaler's checkpoint does not load.
        self.add_module(self.scaler_name, Statistics(rows, self.invert, capacity))

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` overrides that of the output."""
        statistics = self._modules[self.scaler_name]
        buffers = statistics._buffers.values()
        records = torch.is_grad_enabled()
        if is_untraced(x) and not (records and any(map(_requires_grad, buffers))):
            eager = statistics.eager
            if eager is None or not eager.reads(buffers):
                eager = self._start_eager_calls(statistics, x)
            autocast = self.invert and x.dtype in HALVES and is_autocast(x)
            needs_gradient = records and x.requires_grad
            key = (
                x.shape,
                x.stride(),
                x.dtype,
                x.device,
                dtype,
                self._half,
                autocast,
                needs_gradient,
            )
            route: Route | None = eager.routes.get(key)
            if route is None:
                make = partial(eager.route, needs_gradient)
                route = eager.keep(key, self._route(statistics, x, dtype, make))
            if route is not None:
                return route(x.resolve_neg() if x.is_neg() else x)
        return self._route(statistics, x, dtype, partial(_by_operators, statistics))(x)

    def _start_eager_calls(self, statistics: Statistics, x: Tensor) -> EagerCalls:
        self._check(statistics, x)
        eager = EagerCalls(statistics.map, statistics._buffers, list(statistics.table()))
        if (earlier := statistics.eager) and earlier.streams.gpu == eager.streams.gpu:
            eager.streams.used |= earlier.streams.used  # After `functional_call`, say.
        statistics.eager = eager
        return eager

    def _check(self, statistics: Statistics, x: Tensor) -> None:
        if statistics.map is None:
            raise NotFittedError(self._unfitted_message())
        if statistics.width:
            self._require_values(statistics, x)

    def _route(
        self, statistics: Statistics, x: Tensor, dtype: torch.dtype | None, make: Any
    ) -> Any:
        """Check a call, and give the function for it. That is None if `make` gives None."""
        result = dtype or self._result_dtype(x)
        self._check(statistics, x)
        width, frame = statistics.width, statistics.shapes.get("column_order", (0,))[0]
        if self.invert and width == 1 and not frame and x.ndim != 1:
            route = make(x.reshape(-1), 1, result)
            return None if route is None else lambda x: route(x.reshape(-1)).reshape(x.shape)
        axis = feature_axis(x.ndim, self.channel_axis, self.scaler_name)
        if x.ndim == 1 and (width > 1 or not self._takes_vectors):
            raise reshape_error("1D")
        if x.ndim == 1 or not width or not self._is_whole_frame(statistics, x.shape[axis], frame):
            return make(x, axis, result)

        def places() -> Tensor:
            return statistics.column_order[:width].round().to(x.device, torch.int64)

        route = make(x.index_select(axis, places()), axis, result)

        def among_others(x: Tensor) -> Tensor:
            index = places()
            return x.to(result).index_copy(axis, index, route(x.index_select(axis, index)))

        return None if route is None else among_others

    def _is_whole_frame(self, statistics: Statistics, given: int, frame: int) -> bool:
        """Whether input of that width is the fitted frame, and not just the features."""
        name, width = self.scaler_name, statistics.width
        if frame and given == frame and (frame > width or self.takes_whole_frame):
            return True
        if given != width:
            whole = f", or all {frame} columns of the fitted frame" if frame > width else ""
            raise wrong_width(given, name, width, whole)
        if "is_reordered" in statistics.shapes:
            start = f"Pass all {frame} columns of the frame, or list" if frame > width else "List"
            raise ValueError(
                f"A tensor has no column names, and the {name} layer cannot tell whether its "
                "columns are in the order of the 'columns' parameter or of the fitted frame. "
                f"{start} 'columns' in the frame's order and fit again."
            )
        return False

    def extra_repr(self) -> str:
        return f"invert={self.invert}, channel_axis={self.channel_axis}"


def _by_operators(statistics: Statistics, x: Tensor, axis: int, result: torch.dtype) -> Route:
    """The careful formula over the buffers, for autograd, compilers and exporters."""
    map, table = statistics.map, statistics.table()
    if torch.onnx.is_in_onnx_export() and (rows := statistics.rows_for_onnx):
        return mapping.frozen(state.decode(rows, map.inverse), x, axis, result)
    buffers = {name: getattr(statistics, name) for name in statistics.shapes}
    if torch.compiler.is_dynamo_compiling():
        from gpuscale.nn.compiled import operator_route  # It imports the compiler, which is slow.

        if (route := operator_route(map, buffers, table, x, axis, result)) is not None:
            return route
    if torch.compiler.is_compiling():
        # torch 2.6 exports no buffer that is left untouched.
        buffers = {name: row.clone() for name, row in buffers.items()}
    # DistributedDataParallel rewrites buffers, so a formula that saves its rows needs copies.
    table = {k: buffers[k].to(x.device, copy=map.family == "pointwise") for k in table}
    return lambda x: mapping.apply_any(map, table, x, axis, result)
