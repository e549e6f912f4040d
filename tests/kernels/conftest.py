import pytest

from puna.kernels.cpu.support import UnsupportedError


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A feature that the CPU backend refuses by name is reported as an expected failure, not as a pass."""
    try:
        return (yield)
    except UnsupportedError as error:
        pytest.xfail(str(error))
