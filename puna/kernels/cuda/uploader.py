"""Sending a memory-mapped file to the GPU.

The driver copies pageable memory on one thread, which takes longer than the bus does. Here several threads
fill one pinned buffer while the others are on their way.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import cupy
import numpy as np
from numpy.typing import NDArray

from puna.kernels.cuda.gpu import Array, Gpu

PIECE_BYTES = 16 << 20
THREAD_BYTES = 2 << 20


class Uploader:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._threads = ThreadPoolExecutor(min(PIECE_BYTES // THREAD_BYTES, os.cpu_count() or 1))
        self._buffers = cycle(
            [
                (gpu.pinned(PIECE_BYTES), gpu.empty((PIECE_BYTES,)), cupy.cuda.Event(disable_timing=True))
                for _ in range(2)
            ]
        )

    def send(self, data: NDArray[np.uint8]) -> Array:
        """A copy on the device. It lasts for the kernels that are queued before the next call but one."""
        pinned, on_device, sent = next(self._buffers)
        sent.synchronize()
        pinned = pinned[: len(data)]
        cuts = [slice(at, at + THREAD_BYTES) for at in range(0, len(data), THREAD_BYTES)]
        list(self._threads.map(lambda cut: np.copyto(pinned[cut], data[cut]), cuts))
        self.gpu.upload(on_device, pinned)
        sent.record(self.gpu.stream)
        return on_device
