import math

import pytest

from puna.errors import PunaError
from puna.kernels import limits


def test_the_fastest_round_counts(monkeypatch):
    clock = iter([0, 9, 10, 12, *[20, 25] * 5])
    monkeypatch.setattr(limits, "perf_counter", lambda: next(clock))
    assert limits.best_rate(100, lambda: None) == 50


def test_a_backend_can_measure_its_limits(backend):
    try:
        measured = backend.measure_limits()
    except PunaError as error:
        pytest.skip(str(error))
    assert all(0 < rate < math.inf for rate in measured)
