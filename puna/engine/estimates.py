"""Statistics of scored tokens, each with its standard error."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.engine.perplexity import Scores


class Estimate(NamedTuple):
    value: float
    error: float

    def exp(self) -> "Estimate":
        with np.errstate(over="ignore"):
            value = float(np.exp(self.value))
        return Estimate(value, value * self.error)


def mean(values: NDArray[Any]) -> Estimate:
    return Estimate(float(values.mean()), float(values.std()) / max(len(values) - 1, 1) ** 0.5)


def perplexity(scores: Scores) -> Estimate:
    return mean(scores["loss"]).exp()


class Comparison:
    """A model beside its base. Both saw the same tokens, so the errors are those of paired samples."""

    def __init__(self, scores: Scores) -> None:
        self._loss, self._base_loss = loss, base_loss = scores["loss"], scores["base_loss"]
        self.divergences = scores["divergence"]
        self.shifts = 100 * (np.exp(-loss) - np.exp(-base_loss))
        """Of the right token's probability, in percentage points."""
        self.perplexity = perplexity(scores)
        self.base_perplexity = mean(base_loss).exp()
        self.log_ratio = mean(loss - base_loss)
        self.same_top = mean(100.0 * scores["same_top"])

    @property
    def difference(self) -> Estimate:
        ours, theirs = self.perplexity.value, self.base_perplexity.value
        return Estimate(ours - theirs, mean(ours * self._loss - theirs * self._base_loss).error)

    @property
    def correlation(self) -> float:
        spread = float(self._loss.std() * self._base_loss.std())
        covariance = float(((self._loss - self._loss.mean()) * self._base_loss).mean())
        return covariance / spread if spread else float("nan")

    @property
    def rms_shift(self) -> Estimate:
        square, error = mean(self.shifts**2)
        return Estimate(square**0.5, error / (2 * square**0.5) if square else 0.0)
