import numpy as np
import pytest

from scripts.comparing import intervals
from scripts.comparing.intervals import critical_t, speedup


@pytest.mark.parametrize(
    ("risk", "freedom", "tabulated"),
    [(0.05, 1, 12.706), (0.05, 5, 2.571), (0.001, 5, 6.869), (0.01, 120, 2.617)],
)
def test_critical_values_match_the_tables(risk, freedom, tabulated):
    assert critical_t(risk, freedom) == pytest.approx(tabulated, abs=1e-3)


@pytest.mark.parametrize("paired", [True, False])
def test_intervals_miss_as_often_as_they_say(monkeypatch, paired):
    monkeypatch.setattr(intervals, "critical_t", lambda risk, freedom: critical_t(risk, freedom, steps=200))
    rng = np.random.default_rng(0)
    misses = 0
    for _ in range(2000):
        before, after = rng.lognormal(5, 0.02, 6), 1.3 * rng.lognormal(5, 0.06, 6 if paired else 9)
        low, high = speedup(before, after, paired, 0.1).interval
        misses += not low <= 1.3 <= high
    assert 160 < misses < 240  # 200, within three standard deviations


def test_pairing_cancels_drift():
    before = [100, 120, 140, 160]
    after = [95, 114.1, 132.9, 152]
    assert (
        speedup(before, after, True, 0.05).interval[1] < 1 < speedup(before, after, False, 0.05).interval[1]
    )


def test_one_run_gives_no_interval():
    assert speedup([100], [200, 200], False, 0.05) == (pytest.approx(2), None)
