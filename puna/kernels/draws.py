"""How a backend is asked to pick tokens from logits."""

import struct
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

MAX_ALTERNATIVES = 20
CHANGE = struct.Struct("ifff")
"""To one logit: the token's id, a bias, a factor and an amount."""
NO_PENALTY = (1.0, 0.0)


class Penalties(MutableMapping[int, tuple[float, float]]):
    """Kept packed, since there may be thousands, of which one or two change from token to token."""

    def __init__(self, items: Iterable[tuple[int, tuple[float, float]]] = ()) -> None:
        self._offsets: dict[int, int] = {}
        self._packed = bytearray()
        self.highest = -1
        """No id is above it."""
        for token, penalty in items:
            self[token] = penalty

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[int]:
        return iter(self._offsets)

    def __getitem__(self, token: int) -> tuple[float, float]:
        return CHANGE.unpack_from(self._packed, self._offsets[token])[2:]

    def __setitem__(self, token: int, penalty: tuple[float, float]) -> None:
        offset = self._offsets.setdefault(token, len(self._packed))
        self._packed[offset : offset + CHANGE.size] = CHANGE.pack(token, 0.0, *penalty)
        self.highest = max(self.highest, token)

    def __delitem__(self, token: int) -> None:
        offset, last = self._offsets[token], self._packed[-CHANGE.size :]
        self._packed[offset : offset + CHANGE.size], self._offsets[CHANGE.unpack(last)[0]] = last, offset
        del self._packed[-CHANGE.size :], self._offsets[token]

    def copy(self) -> "Penalties":
        twin = Penalties()
        twin._offsets, twin._packed, twin.highest = self._offsets.copy(), self._packed[:], self.highest
        return twin

    def packed_with(self, biases: Iterable[tuple[int, float]]) -> bytearray:
        packed = self._packed[:]
        for token, bias in biases:
            if token in self._offsets:
                CHANGE.pack_into(packed, self._offsets[token], token, bias, *self[token])
            else:
                packed += CHANGE.pack(token, bias, *NO_PENALTY)
        return packed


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

    def packed_changes(self, vocabulary: int) -> bytearray:
        """A `CHANGE` for each token that has a bias or a penalty."""
        penalties = self.penalties
        if type(penalties) is not Penalties or penalties.highest >= vocabulary:
            penalties = Penalties(item for item in penalties.items() if item[0] < vocabulary)
        return penalties.packed_with(item for item in self.biases.items() if item[0] < vocabulary)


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
