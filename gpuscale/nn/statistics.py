"""The part of a layer that holds its numbers: through casts, moves, checkpoints and broadcasts."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor

from gpuscale.backends.torch.bridge import NUMPY_DTYPES
from gpuscale.backends.torch.mapping import precision_of
from gpuscale.maps import Map
from gpuscale.nn import state

_version_of = attrgetter("_version")


class Statistics(torch.nn.Module):
    """Float64 buffers of the feature count and a map's fields, and what is worked out from them.

    Eager calls use `map`. Traced graphs read the tables, which are buffers outside `state_dict`.
    """

    n_features: Tensor
    _buffers: dict[str, Any]

    def __init__(self, map: Map | None, n_features: int | None, invert: bool) -> None:
        super().__init__()
        self.invert = invert
        self.map: Map | None = None
        self.width = 0
        """The feature count, or 0 where any will do."""
        self.table_names: dict[str, str] = {}
        self.plans: dict[Any, Any] = {}
        """What eager calls reuse until the buffers change."""
        self._values: dict[str, Tensor] = {}
        self._watched: list[Tensor] = []
        self._versions: list[int] | None = []
        """The stored buffers and their versions when they were read. None stops the watching."""
        self._store("n_features", torch.zeros((), dtype=torch.float64))
        if map is not None:
            self._read(state.encode(map, n_features or 0))
            self._fill_buffers()

    def notice_changes(self) -> None:
        """Follow edits, `functional_call` and DistributedDataParallel's copy from rank 0."""
        if self._versions is None or self._is_current() or self.map is None:
            return
        if self._read({name: self._buffers[name] for name in self._values}):
            self._fill_buffers()
        elif self._is_watched() and self.n_features.is_cuda and _is_distributed():
            # DDP repeats its broadcast on every step, and reading a GPU's buffers waits for it.
            self._versions = None
        else:
            self._watch(True)

    def _is_watched(self) -> bool:
        return bool(self._watched) and self._watched[0] is self._buffers["n_features"]

    def _is_current(self) -> bool:
        return self._is_watched() and [*map(_version_of, self._watched)] == self._versions

    def _watch(self, is_current: bool) -> None:
        """Unless the buffers are known to hold the map's values, the next call reads them."""
        self._watched = [self._buffers[name] for name in self._values] if is_current else []
        self._versions = [*map(_version_of, self._watched)]

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Assigning a buffer comes through here."""
        super().register_buffer(name, tensor, persistent)
        self._watch(False)

    def _read(self, tensors: dict[str, Tensor]) -> bool:
        """Build the map from stored values. Returns whether they differ from the last ones."""
        values = {
            name: tensor.detach().to("cpu", torch.float64, copy=True)
            for name, tensor in tensors.items()
        }
        if state.same(values, self._values):
            return False
        self.map = state.decode(values, self.invert)
        self._values, self.width, self.plans = values, round(values["n_features"].item()), {}
        return True

    def _fill_buffers(self) -> None:
        assert self.map is not None
        device = self.n_features.device
        table = self.map.table()
        names = {name: f"table_{name}" for name in table}
        for name in set(self._buffers) - {*self._values, *names.values()}:
            delattr(self, name)
        for name, tensor in self._values.items():
            self._store(name, tensor.to(device))
        for row, name in names.items():
            self._store(name, torch.tensor(table[row], device=device), persistent=False)
        self.table_names = names
        self.precisions = {source: precision_of(self.map, source) for source in NUMPY_DTYPES}
        self._watch(True)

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
        is_current = self._is_current()
        for name, buffer in self._buffers.items():
            moved = fn(buffer)
            self._buffers[name] = moved if moved.dtype == buffer.dtype else buffer.to(moved.device)
        self.plans = {}
        self._watch(is_current)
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
            key.removeprefix(prefix): value.detach()
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        kind = state.kind_of(given) if self.map is None else type(self.map)
        names = state.stored_names(kind)
        missing = [name for name in names if name not in given]
        missing_keys += [prefix + name for name in missing]
        unexpected_keys += [prefix + name for name in given if name not in names]
        if missing or kind is None:
            return
        tensors = {name: given[name] for name in names}
        if any(tensor.dtype != torch.float64 for tensor in tensors.values()):
            error_msgs.append(f"{prefix}* were cast from float64, which ruins statistics.")
        elif len(widths := state.widths(tensors) | ({self.width} - {0})) > 1:
            error_msgs.append(
                f"size mismatch for {prefix}*: the feature counts {sorted(widths)} disagree."
            )
        else:
            if local_metadata.get("assign_to_params_buffers"):
                self._store("n_features", tensors["n_features"])
            self._read(tensors)
            self._fill_buffers()

    def __getstate__(self) -> dict[str, Any]:
        # A copy's buffers count their versions afresh.
        return {**self.__dict__, "plans": {}, "_watched": [], "was_current": self._is_current()}

    @torch.inference_mode(False)
    def __setstate__(self, attributes: dict[str, Any]) -> None:
        was_current = attributes.pop("was_current")
        super().__setstate__(attributes)
        for name, buffer in self._buffers.items():
            if buffer.is_inference():
                self._buffers[name] = buffer.clone()
        self._watch(was_current)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
