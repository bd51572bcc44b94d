"""What RobustScaler and MADScaler share: (x - center_) / scale_, from order statistics."""

from typing import Any, ClassVar

import numpy as np

from gpuscale.costs import Cost
from gpuscale.inputs.base import SparseRule
from gpuscale.maps import Affine
from gpuscale.scalers.bounded import BoundedScaler
from gpuscale.scalers.spread import Scales, affine
from gpuscale.scalers.stored import LOCATION, POSITIVE, SCALE, Field, Values, require
from gpuscale.typing import Floats


class CenteredScaler(BoundedScaler):
    _parameter_constraints: ClassVar = {
        **BoundedScaler._parameter_constraints,
        "with_centering": ["boolean"],
        "with_scaling": ["boolean"],
        "unit_variance": ["boolean"],
    }
    _fit_cost = Cost.SELECTION
    _map_attributes = ("center_", "scale_")
    _fields: ClassVar = {
        "center": Field("center_", LOCATION, needed="with_centering"),
        "scale": Field("scale_", POSITIVE, needed="with_scaling", nan_only_with="center"),
        "quarter_scale": Field("_shrunk_scale", SCALE),
    }

    with_centering: bool
    with_scaling: bool
    unit_variance: bool
    _shrunk_scale: Floats | None = None
    """Stands in for the entries of `scale_` that overflowed, if any did."""

    def _sparse_rule(self) -> SparseRule:
        return self._zeros_rule("with_centering")

    def _attributes(self, center: Floats | None, scales: Scales | None) -> dict[str, Any]:
        scale, shrunk = scales or (None, None)
        center = center.copy() if center is not None and self.with_centering else None
        return {"center_": center, "scale_": scale, "_shrunk_scale": shrunk}

    def _unbounded_map(self) -> Affine:
        center = self._vector_if(self.with_centering, "center_", 0.0)
        scale = self._vector_if(self.with_scaling, "scale_", 1.0)
        return affine(center, scale, self._shrunk_scale)

    def _restore(self, values: Values) -> None:
        if values["scale"] is not None and values["quarter_scale"] is None:
            require(~np.isinf(values["scale"]), "an infinite 'scale' needs a 'quarter_scale'")
