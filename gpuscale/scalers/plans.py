"""What repeated transforms reuse, and when that goes stale."""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpuscale.inputs.base import InputOptions
from gpuscale.inputs.matrix import MatrixTransform
from gpuscale.inputs.readers import host_array
from gpuscale.maps import Map


class Plan(NamedTuple):
    """All that a transform needs of a fitted scaler."""

    map: Map
    options: InputOptions
    n_features: int | None
    for_matrices: MatrixTransform | None
    """The short way, if a 2-D array needs no check but for its width."""


class KeepsPlans:
    """Keeps a plan for each direction, until an attribute is assigned or a vector is edited."""

    _map_attributes: ClassVar[tuple[str, ...]] = ()
    """The per-feature vectors that the map is built from. Edits in place are noticed in these."""

    @abstractmethod
    def _check_state(self) -> None:
        """Raise unless there is a fit and the parameters are valid."""

    @abstractmethod
    def _make_plan(self, inverse: bool) -> Plan: ...

    def _plan(self, inverse: bool) -> Plan:
        state = self.__dict__
        if "_plans" not in state:
            self._check_state()
            state["_plans"] = {}
        plans: dict[bool, tuple[Plan, list[bytes]]] = state["_plans"]
        contents = []
        for name in self._map_attributes:
            value = state.get(name)
            if value is not None:
                array = value if type(value) is np.ndarray else host_array(value)
                contents.append(array.tobytes())
        kept = plans.get(inverse)
        if kept is None or kept[1] != contents:
            kept = plans[inverse] = self._make_plan(inverse), contents
        return kept[0]

    def _is_checked(self) -> bool:
        """Whether the parameters have been validated since one was last assigned."""
        return "_plans" in self.__dict__

    def _adopt(self, fitted: dict[str, Any]) -> None:
        """Assign the attributes of a fit, whose parameters have just been checked."""
        self.__dict__.update(fitted, _plans={})

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.__dict__.pop("_plans", None)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name.endswith("_"):
            self.__dict__.pop("_plans", None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_plans"}
