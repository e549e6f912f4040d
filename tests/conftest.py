"""Every backend test runs on the CPU and, where there is one, on the GPU, in memory that starts as NaN."""

import signal
from dataclasses import replace

import numpy as np
import pytest

from puna.errors import PunaError
from puna.kernels.cuda.device import KNOWN_DEVICES


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-as", choices=KNOWN_DEVICES, help="run the GPU under this lesser card's description"
    )
    parser.addoption("--no-poison", action="store_true", help="leave new memory unwritten, for initcheck")


def pytest_configure():
    """A suite run in the background ignores Ctrl-C, as would its children, and tests would wait for ever."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def open_gpu(config, **changes):
    """`changes` are to the fields of its description."""
    pytest.importorskip("cupy")
    from puna.kernels.cuda.backend import CudaBackend

    try:
        device = KNOWN_DEVICES.get(config.getoption("gpu_as")) or CudaBackend().gpu.device
        return CudaBackend(poison=not config.getoption("no_poison"), device=replace(device, **changes))
    except PunaError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def xp(request):
    """NumPy, or CuPy with a GPU that works."""
    if request.param == "cpu":
        return np
    open_gpu(request.config).close()
    return pytest.importorskip("cupy")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def backend(request):
    if request.param == "cpu":
        from puna.kernels.cpu.backend import CpuBackend

        backend = CpuBackend(threads=3, poison=True)
    else:
        backend = open_gpu(request.config)
    yield backend
    backend.close()
