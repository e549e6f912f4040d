"""The CUDA backend: `.cu` kernels compiled by NVRTC and replayed as graphs."""

import ctypes
import sys
from contextlib import suppress
from threading import Thread

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


def driver_present() -> bool:
    """Whether an NVIDIA driver is installed. This needs none of the CUDA packages."""
    with suppress(OSError):
        return bool(ctypes.CDLL(_DRIVER))
    return False


def wake(index: int) -> None:
    """Start making a context, which takes as long as importing CuPy. The backend reports any failure."""

    def make_context() -> None:
        driver, device, context = ctypes.CDLL(_DRIVER), ctypes.c_int(), ctypes.c_void_p()
        if not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(device), index):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)

    if driver_present():
        Thread(target=make_context).start()
