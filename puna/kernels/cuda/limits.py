"""A GPU's limits, measured with NVIDIA's own libraries rather than with the kernels that they judge."""

from collections.abc import Callable

import cupy
import numpy as np

from puna.errors import PunaError
from puna.kernels.cuda.gpu import Gpu
from puna.kernels.limits import READ_BYTES, Limits, best_rate

_SIDE = 4096
_CALLS = 20
"""Queued together, so that the wait for the last hardly counts."""


def measure_limits(gpu: Gpu) -> Limits:
    def rate(amount: int, operation: Callable[[], object]) -> float:
        def run() -> None:
            for _ in range(_CALLS):
                operation()
            gpu.stream.synchronize()

        return best_rate(amount * _CALLS, run)

    memory = gpu.empty((READ_BYTES // 4,), np.float32)
    gpu.fill(memory, 1)
    a, b, out = (gpu.empty((_SIDE, _SIDE), np.float16) for _ in range(3))
    # Zeros would draw less power, and so run at a clock that real weights never see.
    values = np.random.default_rng(0).standard_normal(a.shape, np.float32).astype(np.float16)
    for operand in a, b:
        gpu.upload(operand, values)
    with gpu.stream:
        try:
            flops = rate(2 * _SIDE**3, lambda: cupy.dot(a, b.T, out))
        except ImportError as error:
            raise PunaError("measuring the GPU's limits needs cuBLAS; install nvidia-cublas") from error
        return Limits(rate(READ_BYTES, memory.sum), flops)
