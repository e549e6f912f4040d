"""Picks the device, and says why when that is not the GPU that the machine has."""

import re
from collections.abc import Callable

from puna.errors import PunaError
from puna.kernels.backend import Backend
from puna.kernels.cuda import driver_present, wake


def gpu_index(device: str) -> int | None:
    """Check the name of a device. None stands for the CPU."""
    if device.lower() in ("none", "cpu"):
        return None
    if match := re.fullmatch(r"auto|cuda([0-9]{0,3})", device.lower()):
        return int(match[1] or 0)
    raise PunaError(f"unknown device {device!r}; use auto, none for the CPU, or one GPU such as CUDA0")


def open_backend(device: str, threads: int | None, notify: Callable[[str], None]) -> Backend:
    """Only "auto" falls back on the CPU."""
    if threads is not None and not 1 <= threads <= 1024:
        raise PunaError(f"the number of threads should be from 1 to 1024, not {threads}")
    index, automatic = gpu_index(device), device.lower() == "auto"
    if index is not None and (not automatic or driver_present()):
        wake(index)
        try:
            return _open_gpu(index, notify)
        except PunaError as error:
            if not automatic:
                raise
            notify(f"using the CPU, since the GPU cannot be used: {error}")

    from puna.kernels.cpu.backend import CpuBackend

    return CpuBackend(threads=threads)


def _open_gpu(index: int, notify: Callable[[str], None]) -> Backend:
    try:
        from puna.kernels.cuda.backend import CudaBackend
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        raise PunaError(
            f"{cause}; install puna with its `cuda` extra (`cuda12` for older drivers)"
        ) from error
    return CudaBackend(index=index, progress=notify)
