"""Sending a memory-mapped file to the GPU.

The driver copies pageable memory on one thread, which takes longer than the bus does. Here each of several
threads fills a pinned buffer, while earlier ones are on their way and the caller prepares later ones.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np

from puna.kernels.cuda.gpu import Array, Gpu, Launch
from puna.kernels.formats import Bytes

PIECE_BYTES = 8 << 20
"""The usual size. Buffers are no smaller, so that CuPy's pool can use them again."""
_THREADS = min(8, os.cpu_count() or 1)


class Uploader:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._threads = ThreadPoolExecutor(_THREADS)
        self._filling: deque[tuple[Future[Bytes], Callable[[Array], Launch]]] = deque()
        self._leaving: deque[tuple[Bytes, Any]] = deque()  # each is kept until its event

    def send(self, parts: Sequence[Bytes], use: Callable[[Array], Launch]) -> None:
        """Put `parts` end to end on the device and launch what `use` makes of them, now or by `flush`."""
        if len(self._filling) == _THREADS:
            self._queue_oldest()
        size = sum(map(len, parts))
        pinned = self.gpu.pinned(max(size, PIECE_BYTES))[:size]
        self._filling.append((self._threads.submit(np.concatenate, parts, out=pinned), use))

    def flush(self) -> None:
        while self._filling:
            self._queue_oldest()
        self._release(keep=0)

    def _queue_oldest(self) -> None:
        self.gpu.enter()
        filled, use = self._filling.popleft()
        pinned, sent = filled.result(), cupy.cuda.Event(disable_timing=True)
        on_device = self.gpu.scratch("upload", max(len(pinned), PIECE_BYTES))
        self.gpu.upload(on_device, pinned)
        sent.record(self.gpu.stream)
        self._leaving.append((pinned, sent))
        self.gpu.run([use(on_device)])
        self._release(keep=2)

    def _release(self, keep: int) -> None:
        while len(self._leaving) > keep:
            self._leaving[0][1].synchronize()
            self._leaving.popleft()
