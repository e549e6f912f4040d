"""The CUDA backend: `.cu` kernels compiled by NVRTC and replayed as graphs."""

import ctypes
import sys


def driver_present() -> bool:
    """Whether an NVIDIA driver is installed. This needs none of the CUDA packages."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
