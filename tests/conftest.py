"""Every backend test runs on the CPU and, where there is one, on the GPU, in memory that starts as NaN."""

import pytest

from puna.errors import PunaError


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def backend(request):
    if request.param == "cpu":
        from puna.kernels.cpu.backend import CpuBackend

        backend = CpuBackend(threads=3, poison=True)
    else:
        pytest.importorskip("cupy")
        from puna.kernels.cuda.backend import CudaBackend

        try:
            backend = CudaBackend(poison=True)
        except PunaError as error:
            pytest.skip(str(error))
    yield backend
    backend.close()
