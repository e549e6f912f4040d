"""Kernels on a caller's own CuPy arrays, queued on the current stream as CuPy's own operations are."""

from collections.abc import Callable
from copy import copy
from functools import cache
from threading import Lock

import cupy

from puna.kernels.cuda.device import Device, Kernel
from puna.kernels.cuda.gpu import Argument, Gpu, Launch

_loading = Lock()


def launch(kernel_for: Callable[[Device], Kernel], *arguments: Argument) -> None:
    """On the current device. Any thread may call it."""
    with _loading:
        gpu = copy(_gpu(cupy.cuda.runtime.getDevice()))  # which shares the loaded kernels
        kernel = kernel_for(gpu.device)
        gpu.load({kernel})
    gpu.stream = cupy.cuda.get_current_stream()
    gpu.run([Launch(kernel, arguments)])


@cache
def _gpu(index: int) -> Gpu:
    return Gpu(index, None, poison=False, progress=None)
