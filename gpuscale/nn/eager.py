"""Calls that record nothing: the quickest way to map tensors of one shape, layout and dtype."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gpuscale.backends.cpu.backend import CpuBackend
from gpuscale.backends.torch.bridge import NUMPY_DTYPES, host_view
from gpuscale.backends.torch.sweeps import quick_route
from gpuscale.inputs.base import InputOptions
from gpuscale.inputs.torch_tensors import TorchTensor
from gpuscale.maps import Map
from gpuscale.nn import state
from gpuscale.nn.streams import Streams, can_prepare_kernels

Plan: TypeAlias = Callable[[Tensor], Tensor]

_address_of = Tensor.data_ptr


class EagerCalls:
    """The plans for one set of buffers. They hold for as long as `reads` says so.

    Kernels read the buffers themselves. The CPU's routes derive numbers from them, so there the
    content is compared as well: no counter shows an edit through `.data` or from another process.
    """

    def __init__(self, map: Map, buffers: Mapping[str, Tensor], table: list[str]) -> None:
        self.plans: dict[Any, Plan | None] = {}
        # While these aliases live, no other tensor can turn up at the same address.
        held = {name: buffer.detach() for name, buffer in buffers.items()}
        self._addresses = [_address_of(buffer) for buffer in held.values()]
        self._table, device = [held[name] for name in table], held["n_features"].device
        self._is_readable = all(b.is_contiguous() and b.device == device for b in held.values())
        self._held, self._views, self._content = held, [], b""
        self._streams, self.map = Streams(held["n_features"].get_device(), self._table), map
        if self._is_readable and held["n_features"].is_cpu:
            rows = {name: buffer.numpy() for name, buffer in held.items()}
            self._views = [memoryview(row) for row in rows.values()]
            self._content = b"".join(self._views)
            self.map = state.decode({name: row.copy() for name, row in rows.items()}, map.inverse)

    def reads(self, buffers: Any) -> bool:
        return (
            list(map(_address_of, buffers)) == self._addresses
            and b"".join(self._views) == self._content
        )

    def finish_reads(self) -> None:
        self._streams.finish_reads()

    def plan(self, x: Tensor, axis: int, result: torch.dtype) -> Plan | None:
        """None where only torch's own operators can serve."""
        if not (self._is_readable and x.numel() and (x.is_cpu or can_prepare_kernels(x))):
            return None
        options = InputOptions("ScalerLayer", "auto", axis)
        return (self._on_cpu if x.is_cpu else self._on_gpu)(x, options, result)

    def _on_cpu(self, x: Tensor, options: InputOptions, result: torch.dtype) -> Plan:
        data = TorchTensor(x, options, result)
        order, shape, allocate = data.order, data.block_shape, _allocator(x, data.order, result)
        dtypes, map = (NUMPY_DTYPES[x.dtype], NUMPY_DTYPES[result]), self.map

        def by_numpy(x: Tensor) -> Tensor:
            out = allocate(x)
            blocks = (host_view(t).transpose(order).reshape(shape) for t in (x.detach(), out))
            CpuBackend().prepare(map, *dtypes, None)(*blocks, check=False)
            return out

        return quick_route(map, x, data.axis, result, by_numpy)

    def _on_gpu(self, x: Tensor, options: InputOptions, result: torch.dtype) -> Plan:
        from gpuscale.backends.cuda.map_kernels import KERNELS
        from gpuscale.backends.cuda.tuning import PACK_BYTES

        map: Any = self.map
        if map.family == "lookup":
            # The launch must suit whatever the buffers come to hold: every row, and any size.
            map = replace(map, quantiles=np.broadcast_to(1e300, self._table[0].shape))
        data, gpu, stream = TorchTensor(x, options, result), x.get_device(), self._streams.current
        shape, allocate = data.block_shape, _allocator(x, data.order, result)
        job = NUMPY_DTYPES[x.dtype], NUMPY_DTYPES[result], gpu, [t.data_ptr() for t in self._table]
        with data.scope():
            kernels = KERNELS[map.family](map, *job)
            launch = kernels.contiguous(shape) if x.permute(data.order).is_contiguous() else None

        def any_layout(x: Tensor) -> Tensor:
            data, out = TorchTensor(x, options, result), allocate(x)
            with data.scope():
                block, on = data.as_block(data.array), stream()
                if block.flags.c_contiguous and (unaligned := kernels.contiguous(shape, False)):
                    unaligned(block.data.ptr, out.data_ptr(), on)
                else:
                    kernels.strided(block, data.as_block(TorchTensor(out, options).array), 0)
            return out

        if launch is None:
            return any_layout
        current_gpu = torch._C._cuda_getDevice

        def dense(x: Tensor) -> Tensor:
            address = x.data_ptr()
            if address % PACK_BYTES or current_gpu() != gpu:
                return any_layout(x)
            out = allocate(x)
            launch(address, out.data_ptr(), stream())
            return out

        return dense


def _allocator(x: Tensor, order: list[int], result: torch.dtype) -> Plan:
    """Gives dense outputs whose axes lie in memory in that order."""
    if x.permute(order).is_contiguous():
        return torch.empty_like if result == x.dtype else partial(torch.empty_like, dtype=result)
    return lambda x: torch.empty_permuted(x.shape, order, dtype=result, device=x.device)
