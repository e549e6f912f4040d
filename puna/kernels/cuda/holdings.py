"""The device memory that a record's launches point to."""

import numpy as np

from puna.kernels.cuda.device import Plan
from puna.kernels.cuda.gpu import Array, Gpu, address
from puna.kernels.operands import Rows


class Holdings:
    """Whatever it gives the address of lives as long as it does."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._kept: list[object] = []
        self._constants: dict[tuple[tuple[float, ...], type], Array] = {}

    def pointers(self, *things: Rows | Array | None) -> list[int]:
        self._kept += things
        return [address(thing.memory if isinstance(thing, Rows) else thing) for thing in things]

    def scratch(self, name: str, byte_count: int) -> int:
        """It starts as zeros, since matmuls also read the places of tokens that a step does not have."""
        return self.pointers(self.gpu.scratch(name, byte_count, zeros=True))[0]

    def meeting_place(self, plan: Plan) -> list[int]:
        """Kernels leave the counters at zero."""
        return [
            *self.pointers(self.gpu.scratch("parked", plan.parked_bytes)),
            self.scratch("arrivals", 4 * plan.arrivals),
        ]

    def constant(self, values: tuple[float, ...], dtype: type) -> int:
        if values and (key := (values, dtype)) not in self._constants:
            self._constants[key] = self.gpu.empty((len(values),), dtype)
            self.gpu.upload(self._constants[key], np.array(values, dtype))
        return address(self._constants.get((values, dtype)))
