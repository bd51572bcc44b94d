"""Layers one after another or side by side: what a Pipeline and a ColumnTransformer become."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor

from gpuscale.backends.torch.mapping import holding_dtype
from gpuscale.nn.base import ScalingModule
from gpuscale.nn.buffers import Float64Buffers


class PipelineLayer(ScalingModule):
    """Runs layers in turn, or backwards to invert. Between them, values are float32 or wider."""

    def __init__(self, steps: Sequence[ScalingModule], invert: bool) -> None:
        super().__init__("Pipeline", invert)
        self.steps = torch.nn.ModuleList(steps)

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        result = dtype or self._result_dtype(x)
        steps, between = list(self.steps), holding_dtype(x.dtype, result)
        if not steps:
            return x.to(result, copy=True)
        *earlier, last = steps[::-1] if self.invert else steps
        for step in earlier:
            x = step(x, between)
        z: Tensor = last(x, result)
        return z


class Branch(NamedTuple):
    layer: ScalingModule
    columns: Sequence[int]
    weight: float | None


class Routing(Float64Buffers):
    """Each branch's `columns_N` and `weight_N`, and how many branches use each input column."""

    uses: Tensor

    def __init__(self, branches: Sequence[Branch], width: int, invert: bool) -> None:
        super().__init__()
        self.invert = invert
        used = [column for branch in branches for column in branch.columns]
        rows: dict[str, Any] = {"uses": np.bincount(np.array(used, int), minlength=width)}
        for number, branch in enumerate(branches):
            rows[f"columns_{number}"] = branch.columns
            if branch.weight is not None:
                rows[f"weight_{number}"] = branch.weight
        self.hold(rows)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A layer from an unfitted ColumnTransformer takes the shapes from the checkpoint."""
        keys, errors = {name: prefix + name for name in self._buffers}, rest[-1]
        given = {name: state_dict[key] for name, key in keys.items() if key in state_dict}
        if any(row.dtype != torch.float64 for row in given.values()):
            errors.append(f"{prefix}* were cast from float64, which ruins column numbers.")
        elif self.invert and "uses" in given and (given["uses"].round() != 1).any():
            errors.append(f"{prefix}* drop or repeat a column, so there is no inverse.")
        else:
            if not len(self.uses) and len(given) == len(keys):
                self.hold({name: row.numpy(force=True) for name, row in given.items()})
            super()._load_from_state_dict(state_dict, prefix, *rest)


class ColumnsLayer(ScalingModule):
    """Gives each branch its columns of a 2-D tensor, and joins the results in the branches' order.

    A width of 0 leaves the columns for `load_state_dict` to supply.
    """

    def __init__(self, branches: Sequence[Branch], width: int, invert: bool) -> None:
        super().__init__("ColumnTransformer", invert)
        self.branches = torch.nn.ModuleList(branch.layer for branch in branches)
        self.routing = Routing(branches, width, invert)

    def forward(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        result = dtype or self._result_dtype(x)
        self._check(x)
        between, start = holding_dtype(x.dtype, result), 0
        outputs, places = [x[:, :0].to(between)], []
        for number, layer in enumerate(self.branches):
            columns = getattr(self.routing, f"columns_{number}").round().to(x.device, torch.int64)
            weight = getattr(self.routing, f"weight_{number}", None)
            if not (count := columns.shape[0]):
                continue
            if self.invert:
                part, start = x[:, start : start + count], start + count
                if weight is not None:
                    part = part.to(between) / weight.to(x.device, between, copy=True)
                outputs.append(layer(part, between))
            else:
                part = layer(x.index_select(1, columns), between)
                if weight is not None:
                    part = part * weight.to(x.device, between, copy=True)
                outputs.append(part)
            places.append(columns)
        z = torch.cat(outputs[1:] or outputs, 1).to(result)
        return z.index_copy(1, torch.cat(places), z) if self.invert else z

    def _check(self, x: Tensor) -> None:
        width = self.routing.uses.shape[0]
        if not width:
            raise NotFittedError(self._unfitted_message())
        self.routing.require_float64()
        self._require_values(self.routing, x)
        if x.ndim != 2 or x.shape[1] != width:
            raise ValueError(
                f"X has shape {tuple(x.shape)}, but the ColumnTransformer layer is expecting rows "
                f"of all {width} columns that it was fitted on."
            )
