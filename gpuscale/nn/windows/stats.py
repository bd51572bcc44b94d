"""The statistics that a call hands back, and how they undo its scaling."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

from gpuscale.scalers.noise import EPSILON_32


class WindowStats(NamedTuple):
    """Each window's location and scale: float64 for float64 input, and else float32.

    The window's axes are kept, with length 1. The last two fields hold what the dtype could not,
    for `inverse`. Statistics that are made by hand may leave them out.
    """

    loc: Tensor
    scale: Tensor
    loc_low: Tensor | None = None
    """What rounding took from `loc`."""
    scale_excess: Tensor | None = None
    """Zero, unless the scale is beyond the dtype's largest number, which `scale` then holds."""

    def half_scale(self) -> Tensor:
        """Half of the whole scale, which the dtype always holds."""
        if self.scale_excess is None:
            return self.scale * 0.5
        return torch.add(self.scale * 0.5, self.scale_excess, alpha=0.5)

    def restore(self, z: Tensor) -> Tensor:
        """z * scale + loc. Halves, because the product can overflow where the sum does not."""
        half = z * self.half_scale()
        if self.loc_low is not None:
            # After `_replace(loc=...)`, the low part may be that of a far larger location.
            is_rounding = self.loc_low.abs() <= self.loc.abs() * EPSILON_32
            half = torch.add(half, self.loc_low * is_rounding, alpha=0.5)
        return torch.add(half, self.loc, alpha=0.5) * 2


# torch.export.save refuses a named tuple that has no name to be stored under.
_register_namedtuple(WindowStats, serialized_type_name="gpuscale.nn.WindowStats")
