"""Speed-ups, with confidence intervals from Student's t on the logarithms of speeds.

Each speed is from one run of a process. Repetitions within a run share its memory layout, clocks and
neighbours, so their spread says little about the next run.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from math import cos, exp, log, pi, sqrt, tan
from statistics import fmean, variance
from typing import NamedTuple


class Speedup(NamedTuple):
    ratio: float
    interval: tuple[float, float] | None
    """None if a side ran only once."""


def speedup(before: Sequence[float], after: Sequence[float], paired: bool, risk: float) -> Speedup:
    """The interval misses the true ratio with probability `risk`.

    If `paired`, runs at the same index were neighbours in time, so a drift in the machine cancels.
    """
    old, new = [log(speed) for speed in before], [log(speed) for speed in after]
    change = fmean(new) - fmean(old)
    if min(len(old), len(new)) < 2:
        return Speedup(exp(change), None)
    samples = [[b - a for a, b in zip(old, new, strict=True)]] if paired else [old, new]
    parts = [(variance(sample) / len(sample), len(sample) - 1) for sample in samples]
    margin = 0.0
    if total := sum(part for part, _ in parts):
        freedom = 1 / sum((part / total) ** 2 / degrees for part, degrees in parts)  # Welch-Satterthwaite
        margin = min(critical_t(risk, freedom) * sqrt(total), 100)  # exp must not overflow
    return Speedup(exp(change), (exp(change - margin), exp(change + margin)))


def critical_t(risk: float, freedom: float, steps: int = 20_000) -> float:
    """The value that |t| exceeds with probability `risk`.

    The angle atan(t / sqrt(freedom)) has the density cos(angle) ** (freedom - 1), which is summed in steps.
    """
    width = pi / 2 / steps
    areas = [0, *accumulate(cos((step + 0.5) * width) ** (freedom - 1) for step in range(steps))]
    wanted = (1 - risk) * areas[-1]
    step = bisect(areas, wanted) - 1
    return sqrt(freedom) * tan((step + (wanted - areas[step]) / (areas[step + 1] - areas[step])) * width)
