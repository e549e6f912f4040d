"""How a backend is asked to pick tokens from logits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

MAX_ALTERNATIVES = 20


@dataclass(slots=True)
class Draw:
    """How to pick a token from one row of logits.

    The mask, the biases and the penalties change the logits. Top-n-sigma, top-k, typical, top-p, min-p and
    XTC then cut the candidates in that order, ranking equal logits by lower id and always keeping one. The
    winner has the highest logit / temperature - log(-log(u)), where
    u = ((mix(key + id * 0x9E3779B97F4A7C15) >> 41) + 0.5) / 2**23 and mix is SplitMix64's finalizer.
    """

    key: int
    """64 random bits, derived from the seed and the position."""
    temperature: float
    """0 or less picks the highest logit that is left."""
    top_k: int
    """0 or less keeps all."""
    top_p: float
    min_p: float
    biases: Mapping[int, float] = field(default_factory=dict)
    """By token id. Minus infinity bans a token."""
    penalties: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """By id: a factor that divides a positive logit and multiplies another, then an amount to deduct."""
    top_n_sigma: float = 0.0
    """If positive, keeps the logits within this many standard deviations of the highest."""
    typical_p: float = 1.0
    """Keeps the logits nearest to their expected value, until they hold more than this share."""
    xtc_threshold: float = 1.0
    """If 0.5 or less, only the last stays of the tokens that are at least this likely."""
    mask: bytes | None = None
    """A bit for each token that is allowed, lowest bit first."""
    alternatives: int | None = None
    """If given, `Odds` are found, with this many of the likeliest tokens."""

    def changes(self, vocabulary: int) -> list[tuple[int, float, float, float]]:
        """Each token that has a bias or a penalty: its id, bias, factor and amount."""
        biases, penalties = self.biases, self.penalties
        found = [(t, biases.get(t, 0.0), f, a) for t, (f, a) in penalties.items() if t < vocabulary]
        return found + [
            (t, bias, 1.0, 0.0) for t, bias in biases.items() if t < vocabulary and t not in penalties
        ]


class Odds(NamedTuple):
    """Log-probabilities by the model alone, before anything that a `Draw` does to its logits."""

    drawn: float
    top: list[tuple[int, float]]
    """The likeliest first."""


class Sampled(Protocol):
    """Tokens that the device is drawing."""

    @property
    def queued(self) -> bool:
        """The host is free until it asks for the tokens. This is the same for all samples of a backend."""

    def tokens(self) -> list[int | None]:
        """One a draw: None where the logits held NaN or plus infinity, or nothing could be drawn."""

    def odds(self, row: int) -> Odds:
        """Of a draw that asked for them, and has a token."""

    def only(self, rows: Sequence[int]) -> "Sampled":
        """The tokens of these draws, to feed to a step."""
