"""torch's tensors, dtypes and streams as NumPy's and CuPy's. Nothing is copied."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from gpuscale.typing import Array

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)


def host_view(tensor: torch.Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    dtype: host_view(torch.empty(0, dtype=dtype, device="cpu")).dtype for dtype in FLOATS + INTEGERS
}


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the output: integers and booleans give float32."""
    if dtype not in NUMPY_DTYPES:
        raise ValueError(f"{dtype} tensors cannot be scaled: convert them to torch.float32.")
    return dtype if dtype.is_floating_point else torch.float32


def current_stream(gpu: int) -> Any:
    """torch's current stream on a GPU, as a CuPy stream."""
    import cupy

    with cupy.cuda.Device(gpu):
        return cupy.cuda.Stream.from_external(torch.cuda.current_stream(gpu))
