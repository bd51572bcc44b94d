"""The part of a layer that holds its numbers: through casts, moves, checkpoints and broadcasts."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from gpuscale.backends.torch.bridge import NUMPY_DTYPES
from gpuscale.backends.torch.mapping import make_table, table_dtype
from gpuscale.maps import Map
from gpuscale.nn import state


class Statistics(torch.nn.Module):
    """The map's fields are float64 buffers, and are the truth. All else is worked out from them.

    The tables are buffers too, outside `state_dict`, so that traced graphs read them.
    """

    n_features: Tensor
    _buffers: dict[str, Any]

    def __init__(self, map: Map | None, n_features: int | None, invert: bool) -> None:
        super().__init__()
        self.invert = invert
        self.map: Map | None = None
        self.width = 0
        """The feature count, or 0 where any will do."""
        self.table_names: dict[torch.dtype, str] = {}
        self.plans: dict[Any, Any] = {}
        """What the layer's eager calls reuse until the buffers change."""
        self._adopted: dict[str, Tensor] = {}
        self._versions: list[int] | None = []
        self._store("n_features", torch.tensor(n_features or 0, dtype=torch.float64))
        if map is not None:
            width = torch.tensor(n_features or 0, dtype=torch.float64, device="cpu")
            self._adopt({"n_features": width, **state.encode(map)})

    def notice_changes(self) -> None:
        """Follow writes to the buffers, such as DistributedDataParallel's from rank 0."""
        if self._versions is None or self._versions == self._read_versions():
            return
        changed = self._adopt({name: self._buffers[name] for name in self._adopted})
        # DDP then repeats its broadcast on every step, and reading a GPU's buffers waits for it.
        if not changed and self.n_features.is_cuda and _is_distributed():
            self._versions = None

    def _read_versions(self) -> list[int]:
        return [buffer._version for buffer in self._buffers.values()]

    def _adopt(self, tensors: dict[str, Tensor]) -> bool:
        """Take the feature count and a map's fields. Returns whether they are news."""
        tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        changed = not state.same(tensors, self._adopted)
        if changed:
            self.map = state.decode(tensors, self.invert)
            self.width = round(tensors["n_features"].item())
            self._adopted, self.plans = tensors, {}
            self._fill_buffers(self.map)
        self._versions = self._read_versions()
        return changed

    def _fill_buffers(self, map: Map) -> None:
        device = self.n_features.device
        for name, tensor in self._adopted.items():
            self._store(name, tensor.to(device))
        roundings = {source: table_dtype(map, source) for source in NUMPY_DTYPES}
        names = {dtype: f"table_{NUMPY_DTYPES[dtype]}" for dtype in roundings.values()}
        for name in set(self._buffers) - {*self._adopted, *names.values()}:
            delattr(self, name)
        for dtype, name in names.items():
            self._store(name, make_table(map, dtype, device), persistent=False)
        self.table_names = {source: names[dtype] for source, dtype in roundings.items()}

    @torch.inference_mode(False)  # Inference tensors do not count their versions.
    def _store(self, name: str, tensor: Tensor, persistent: bool = True) -> None:
        held = self._buffers.get(name)
        if held is not None and (held.shape, held.device) == (tensor.shape, tensor.device):
            held.copy_(tensor)  # In place, for the sake of graphs that were captured.
        else:
            self.register_buffer(name, tensor.clone(), persistent)

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every cast and move of a module comes through here. Moves are followed, casts are not."""
        unchanged = self._versions == self._read_versions()
        for name, buffer in self._buffers.items():
            moved = fn(buffer)
            self._buffers[name] = moved if moved.dtype == buffer.dtype else buffer.to(moved.device)
        self._versions, self.plans = self._read_versions() if unchanged else [], {}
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
        given = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        kind = state.kind_of(given) if self.map is None else type(self.map)
        names = ["n_features", *(state.field_names(kind) if kind else [])]
        missing = [name for name in names if name not in given]
        missing_keys += [prefix + name for name in missing]
        unexpected_keys += [prefix + name for name in given if name not in names]
        if missing or kind is None:
            return
        tensors = {name: given[name] for name in names}
        width = tensors["n_features"]
        if any(tensor.dtype != torch.float64 for tensor in tensors.values()):
            error_msgs.append(f"{prefix}* were cast from float64, which ruins statistics.")
        elif self.width not in (0, round(width.item())):
            error_msgs.append(
                f"size mismatch for {prefix}*: the checkpoint has {width.item():.0f} features, "
                f"and the layer has {self.width}."
            )
        else:
            if local_metadata.get("assign_to_params_buffers"):
                self._store("n_features", width)
            # The buffers may hold anything, as after `to_empty`.
            self._adopted = {}
            self._adopt(tensors)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "plans": {}}

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)
        with torch.inference_mode(False):
            for name, buffer in self._buffers.items():
                if buffer.is_inference():
                    self._buffers[name] = buffer.clone()
        self._versions = []


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
