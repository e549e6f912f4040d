"""The rates that no model can beat on a device, and the way in which both backends time them."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

READ_BYTES = 1 << 30
"""Read to find the bandwidth. It is far more than any cache holds."""
_ROUNDS = 7


class Limits(NamedTuple):
    bytes_per_second: float
    """Reading the device's memory."""
    flops_per_second: float
    """A multiply-add counts as two. On a GPU this is cuBLAS in f16; on a CPU, bare int8 dot products."""


def best_rate(amount: float, run: Callable[[], object]) -> float:
    """`amount` a second, in the fastest of a few calls. `run` returns only when its work is done."""
    seconds = []
    for _ in range(_ROUNDS):
        started = perf_counter()
        run()
        seconds.append(perf_counter() - started)
    return amount / min(seconds)
