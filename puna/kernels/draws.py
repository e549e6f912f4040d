"""How a backend is asked to pick tokens from logits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Draw:
    """How to pick a token from one row of logits.

    The biases are added. Top-k, top-p and min-p then cut the candidates in that order, ranking equal logits
    by lower id and always keeping the best. The winner has the highest logit / temperature - log(-log(u)),
    where u = ((mix(key + id * 0x9E3779B97F4A7C15) >> 41) + 0.5) / 2**23 and mix is SplitMix64's finalizer.
    """

    key: int
    """64 random bits, derived from the seed and the position."""
    temperature: float
    """0 or less picks the highest logit."""
    top_k: int
    """0 or less keeps all."""
    top_p: float
    min_p: float
    biases: Mapping[int, float] = field(default_factory=dict)
    """By token id. Minus infinity bans a token."""


class Sampled(Protocol):
    """Tokens that the device is drawing."""

    def ready(self) -> bool: ...

    def tokens(self) -> list[int | None]:
        """One a draw: None where the logits held NaN or plus infinity, or nothing could be drawn."""
