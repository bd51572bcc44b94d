"""The part of a layer that holds its numbers, and reads them from checkpoints."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from gpuscale.backends.torch.constants import outside_the_trace
from gpuscale.nn import state
from gpuscale.nn.buffers import Float64Buffers
from gpuscale.nn.eager import EagerCalls


class Statistics(Float64Buffers):
    """The buffers are the rows of `state`. Every call computes from them."""

    n_features: Tensor
    column_order: Tensor
    map: Any = None
    """The map as it was loaded, if any. Only its kind and options may be relied on."""
    width = 0
    """The feature count, or 0 where any will do."""
    eager: EagerCalls | None = None
    rows_for_onnx: state.Rows | None = None

    def __init__(self, rows: state.Rows, invert: bool, capacity: int) -> None:
        super().__init__()
        self.invert, self.capacity = invert, capacity
        self._adopt(rows)

    def _adopt(self, rows: state.Rows, device: torch.device | None = None) -> None:
        if self.eager is not None:
            self.eager.streams.finish_reads()
        self.hold(rows, device)
        self.eager, self.shapes = None, {name: row.shape for name, row in rows.items()}
        if len(rows) > 1:
            self.map = state.decode(self._copied(rows), self.invert)
            self.width, self.table_names = round(float(rows["n_features"])), list(self.map.table())

    @staticmethod
    def _copied(rows: state.Rows) -> state.Rows:
        return {name: row.copy() for name, row in rows.items()}

    def table(self) -> dict[str, Tensor]:
        """The buffers that formulas read, which a caller may have replaced."""
        self.require_float64()
        table = {name: getattr(self, name) for name in self.table_names}
        for name, row in table.items():
            if not torch.jit.is_tracing() and row.shape != self.shapes[name]:
                raise ValueError(
                    f"The buffer {name!r} has shape {tuple(row.shape)}, and not "
                    f"{self.shapes[name]}. Only load_state_dict can change a layer's options."
                )
        return table

    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        """The ONNX exporter walks a model before it puts stand-ins in place of the buffers."""
        if torch.onnx.is_in_onnx_export() and not torch.jit.is_tracing():
            with outside_the_trace():
                if type(self.n_features) is Tensor and not self.n_features.is_meta:
                    self.__dict__["rows_for_onnx"] = self._copied(_on_host(self._buffers))
        return super().named_modules(*arguments, **options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        earlier = self.n_features
        super()._apply(fn, recurse)
        if self.n_features is not earlier:
            self.eager = None
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Unlike torch's own, this takes the names and shapes too from the checkpoint."""
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if any(tensor.dtype != torch.float64 for tensor in given.values()):
            error_msgs.append(f"{prefix}* were cast from float64, which ruins statistics.")
            return
        try:
            rows = self._checked(_on_host(given))
        except KeyError as error:
            missing = [name for name in self._buffers if name not in given] or error.args
            missing_keys += [prefix + name for name in missing]
            unexpected_keys += [prefix + name for name in given if name not in self._buffers]
        except ValueError as error:
            error_msgs.append(f"{prefix}*: {error}")
        else:
            known = {*rows, "clip", "steep", "norm", "normal"}  # Release 0.1.0 had the last four.
            unexpected_keys += [prefix + name for name in given if name not in known]
            assigns = local_metadata.get("assign_to_params_buffers")
            self._adopt(rows, given["n_features"].device if assigns else None)

    def _checked(self, rows: state.Rows) -> state.Rows:
        """A checkpoint's rows in today's form."""
        if not rows["n_features"] >= 0:
            raise ValueError("the checkpoint is of a layer that to_empty() left without values.")
        if len(rows) == 1 and self.map is None:
            if rows["n_features"]:
                raise ValueError(
                    "a loader that fills state_dict() in place needs the buffers to be there. "
                    "Build the layer from a scaler fitted on any rows of the same width."
                )
            return rows
        if len(rows) == 1:
            raise KeyError("needs_float64")
        per_feature = (v for k, v in rows.items() if v.ndim and k not in ("clip", "column_order"))
        width = round(float(rows["n_features"]))
        widths = {width, self.width or width, *(row.shape[-1] for row in per_feature)}
        if len(widths) > 1:
            raise ValueError(f"size mismatch: the feature counts {sorted(widths)} disagree.")
        if "needs_float64" not in rows:  # It says nothing of the frame, so the layer's order stays.
            order = {k: v for k, v in self._buffers.items() if k in state.ORDER_NAMES}
            if any(row.is_meta or row.isnan().any() for row in order.values()):
                order = {}
            return state.upgrade(rows, self.capacity) | _on_host(order)
        whole = state.encode(state.decode(rows, False), width, len(rows.get("quantiles", ())))
        if any(rows[name].shape != row.shape for name, row in whole.items()):
            raise ValueError("size mismatch: the shapes do not belong together.")
        return {name: rows[name] for name in (*whole, *state.ORDER_NAMES) if name in rows}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "eager": None, "rows_for_onnx": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        if "plans" in attributes:  # A whole model that release 0.1.0 pickled.
            self.capacity, self._non_persistent_buffers_set = 2, set()
            stored = _on_host({name: self._buffers[name] for name in attributes["_values"]})
            self._adopt(state.upgrade(stored, 2) if stored else state.UNFITTED)


def _on_host(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
