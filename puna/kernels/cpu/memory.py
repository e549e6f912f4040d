"""Allocation: aligned, checked against what the machine has, and on huge pages where that pays."""

import mmap
from math import prod
from typing import Any

import numpy as np

from puna.errors import OutOfMemoryError
from puna.kernels.cpu.host import available_bytes
from puna.kernels.formats import Bytes
from puna.kernels.rounding import round_up

LINE_BYTES = 64
_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 32 << 20


def spaced(row_bytes: int) -> int:
    """A stride of an odd number of cache lines, so that rows do not compete for one cache set."""
    return round_up(row_bytes, 2 * LINE_BYTES) + LINE_BYTES


def aligned(byte_count: int) -> Bytes:
    """Not initialized. NumPy asks the system for huge pages under arrays of 4 MiB and more."""
    large = byte_count >= _HUGE_PAGE_BYTES
    alignment = _HUGE_PAGE_BYTES if large else 2 * LINE_BYTES
    try:
        # Linux promises memory that it does not have, and kills the process that touches it.
        if large and byte_count > available_bytes():
            raise MemoryError
        block = np.empty(byte_count + 2 * alignment, np.uint8)
    except MemoryError:
        wanted, free = byte_count >> 20, available_bytes() >> 20
        raise OutOfMemoryError(
            f"out of memory: {wanted:,} MiB more are needed and {free:,} are free"
        ) from None
    start = alignment - block.ctypes.data % alignment
    return block[start : start + byte_count]


def release_file_pages(data: Bytes) -> None:
    """If `data` is part of a read-only mapped file, stop holding it in this process's memory."""
    owner: Any = data
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and memoryview(owner).readonly:
        offset = data.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
        lead = offset % mmap.PAGESIZE
        owner.madvise(mmap.MADV_DONTNEED, offset - lead, data.size + lead)


class Allocator:
    def __init__(self, poison: bool) -> None:
        self._poison = poison
        self._slab: Bytes = np.empty(0, np.uint8)
        self._scratch: dict[str, Bytes] = {}

    def allocate(self, *shape: int) -> Bytes:
        block = aligned(prod(shape))
        if self._poison:
            block.fill(0xFF)
        return block.reshape(shape)

    def packed(self, *shape: int) -> Bytes:
        """For weights: small matrices lie end to end in slabs, to share huge pages."""
        size = prod(shape)
        if size > _SLAB_BYTES // 4:
            return self.allocate(*shape)
        if size > self._slab.size:
            self._slab = self.allocate(_SLAB_BYTES)
        block, self._slab = self._slab[:size], self._slab[round_up(size, LINE_BYTES) :]
        return block.reshape(shape)

    def scratch(self, purpose: str, rows: int, row_bytes: int) -> Bytes:
        """Rows that every record shares. If they must grow, earlier records keep the earlier ones."""
        stride = spaced(row_bytes)
        if purpose not in self._scratch or self._scratch[purpose].size < rows * stride:
            self._scratch[purpose] = self.allocate(rows * stride)
        return self._scratch[purpose][: rows * stride].reshape(rows, stride)

    def clear(self) -> None:
        self._slab = np.empty(0, np.uint8)
        self._scratch.clear()
