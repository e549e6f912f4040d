"""Matrices of f32, f16 or bf16 that are NumPy's or CuPy's alike. bf16 may be given as its bits, in uint16."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from puna.errors import PunaError
from puna.kernels.cpu.host import usable_cores

Array = Any

STORAGE = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
FLOAT_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}

_NAMES = FLOAT_NAMES | {"uint16": "BF16"}
_HOST_BAND, _DEVICE_BAND = 500_000, 1 << 25
"""Elements. The processor's cache holds the first, and the second keeps a GPU busy.

A power of two for the first would put each row of a transposed band in the same sets of the cache.
"""
_MOST_THREADS = 8
"""Python's lock is held between NumPy's calls, so more would mostly wait for it."""


def array_module(gpu: int | None) -> ModuleType:
    """NumPy, or CuPy with that GPU made the current one."""
    if gpu is None:
        return np
    cupy = import_module("cupy")
    cupy.cuda.Device(gpu).use()
    return cupy


def module_of(x: Array) -> ModuleType:
    return sys.modules["cupy"] if hasattr(x, "__cuda_array_interface__") else np


def on_host(x: Array) -> Array:
    return x if module_of(x) is np else x.get()


def float_type(dtype: Any) -> str:
    """F32, F16 or BF16, from that name in either case or from a dtype."""
    name = dtype if isinstance(dtype, str) else str(np.dtype(dtype))
    if (found := _NAMES.get(name, name.upper())) not in STORAGE:
        raise PunaError(f"expected f32, f16 or bf16, not {name}")
    return found


def as_asked(x: Array, dtype: Any) -> Array:
    """bf16 stays in uint16 if it was asked for by name, since NumPy has no such type of its own."""
    return x if isinstance(dtype, str) else x.view(dtype)


def check_matrix(x: Array) -> None:
    if x.ndim != 2 or not x.size:
        raise PunaError(f"expected a matrix with at least one element, not an array of shape {x.shape}")


def widened(x: Array) -> Array:
    """As f32."""
    if float_type(x.dtype) == "BF16":
        return (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return x.astype(np.float32, copy=False)


def narrowed(x: Array, name: str) -> Array:
    """f32 to the nearest value of a float type, ties to even."""
    if name != "BF16":
        return x.astype(STORAGE[name], copy=False)
    bits = x.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return module_of(x).where(x == x, rounded, 0x7FC0).astype(np.uint16)  # the carry could undo a NaN


@cache
def default_threads() -> int:
    """Counting the cores reads a file for each, which is too slow to do for every tensor."""
    return usable_cores()


def row_bands(rows: int, columns: int, size: int, multiple: int = 1) -> list[slice]:
    """Runs of rows, cut at multiples of `multiple`, that have at most `size` elements if they can."""
    step = multiple * max(1, size // (columns * multiple))
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def for_each_band(
    x: Array, work: Callable[[slice], None], threads: int | None = None, multiple: int = 1
) -> None:
    """NumPy's `row_bands` are shared among threads. NaN and infinity pass through them without warnings."""
    host = module_of(x) is np
    bands = row_bands(len(x), x.size // len(x), _HOST_BAND if host else _DEVICE_BAND, multiple)
    quietly = np.errstate(all="ignore")(work)
    threads = min(threads or default_threads(), _MOST_THREADS, len(bands))
    if host and threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(quietly, bands))
    else:
        list(map(quietly, bands))
