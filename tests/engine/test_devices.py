import sys
from types import SimpleNamespace

import pytest

from puna.engine import devices
from puna.errors import PunaError


def machine(monkeypatch, driver, make_backend):
    """With no `make_backend`, the CUDA packages are missing."""
    monkeypatch.setattr(devices, "driver_present", lambda: driver)
    module = make_backend and SimpleNamespace(CudaBackend=make_backend)
    monkeypatch.setitem(sys.modules, "puna.kernels.cuda.backend", module)


def working(index, progress):
    return SimpleNamespace(name=f"CUDA{index}", close=lambda: None)


def too_old(index, progress):
    raise PunaError("too old: buy another")


@pytest.mark.parametrize(
    ("device", "driver", "make_backend", "name", "note"),
    [
        ("auto", True, working, "CUDA0", None),
        ("cuda1", True, working, "CUDA1", None),
        ("none", True, working, "CPU", None),
        ("auto", False, None, "CPU", None),
        ("auto", True, None, "CPU", "`cuda` extra"),
        ("auto", True, too_old, "CPU", "too old: buy another"),
    ],
)
def test_the_choice_and_its_reason(monkeypatch, device, driver, make_backend, name, note):
    machine(monkeypatch, driver, make_backend)
    notes = []
    backend = devices.open_backend(device, 1, notes.append)
    backend.close()
    assert (backend.name, [note in line for line in notes]) == (name, [True] if note else [])


def test_a_gpu_asked_for_by_name_never_falls_back(monkeypatch):
    machine(monkeypatch, True, too_old)
    with pytest.raises(PunaError, match="too old"):
        devices.open_backend("CUDA0", None, print)
