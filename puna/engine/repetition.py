"""The penalties for repeating oneself, as changes to the logits of a few tokens."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from puna.models.tokenizer import Tokenizer, check_text

Penalties = dict[int, tuple[float, float]]
"""As in `Draw`."""
Breakers = Mapping[int, set[tuple[int, ...]]]
"""For each token in which a breaker starts, the tokens that may complete it."""

_BREAKER_BYTES, _BREAKER_TOKENS = 40, 20
_LOG_OF_MOST = 55.0
"""Keeps a penalty within f32."""
_found: WeakKeyDictionary[Tokenizer, tuple[tuple[str, ...], Breakers]] = WeakKeyDictionary()


def count_penalties(recent: list[int], repeat: float, presence: float, frequency: float) -> Penalties:
    if not frequency:
        return dict.fromkeys(recent, (repeat, presence))
    return {token: (repeat, presence + count * frequency) for token, count in Counter(recent).items()}


class Dry(NamedTuple):
    """ "Don't repeat yourself": a token pays by the length of the repetition that it would carry on."""

    multiplier: float
    base: float
    allowed_length: int
    breakers: Breakers

    def add_to(self, penalties: Penalties, recent: list[int]) -> None:
        if len(recent) <= self.allowed_length or (self.allowed_length and recent.count(recent[-1]) == 1):
            return
        if (limit := self._since_breaker(recent)) < self.allowed_length:
            return
        longest: dict[int, int] = {}
        for back, length in enumerate(_overlaps(recent[::-1]), 1):
            if length >= self.allowed_length:
                longest[recent[-back]] = max(length, longest.get(recent[-back], 0))
        for token, length in longest.items():
            if () not in self.breakers.get(token, ()):
                growth = min((min(length, limit) - self.allowed_length) * math.log(self.base), _LOG_OF_MOST)
                factor, amount = penalties.get(token, (1.0, 0.0))
                penalties[token] = factor, amount + self.multiplier * math.exp(growth)

    def _since_breaker(self, recent: list[int]) -> int:
        for after in range(len(recent), 0, -1):
            if (tails := self.breakers.get(recent[after - 1])) is None:
                continue
            if whole := [len(tail) for tail in tails if tuple(recent[after : after + len(tail)]) == tail]:
                return len(recent) - after - max(whole)
        return len(recent)


def _overlaps(items: list[int]) -> list[int]:
    """For each shift from 1 on, for how long `items` then agrees with itself. This is the Z algorithm."""
    lengths, start, end = [0] * len(items), 0, 0
    for shift in range(1, len(items)):
        length = min(lengths[shift - start], end - shift) if shift < end else 0
        while shift + length < len(items) and items[length] == items[shift + length]:
            length += 1
        lengths[shift] = length
        if shift + length > end:
            start, end = shift, shift + length
    return lengths[1:]


def find_breakers(tokenizer: Tokenizer, texts: tuple[str, ...]) -> Breakers:
    """This reads the whole vocabulary, so the latest answer is kept."""
    if (known := _found.get(tokenizer)) and known[0] == texts:
        return known[1]
    pieces = [tokenizer.piece(token, special=True) for token in range(tokenizer.size)] if texts else []
    breakers = defaultdict(set)
    for text in {check_text(text).encode()[:_BREAKER_BYTES] for text in texts}:
        for token, piece in [(token, piece) for token, piece in enumerate(pieces) if text[0] in piece]:
            rests = [text[cut:] for cut in range(1, len(text)) if piece.endswith(text[:cut])]
            for rest in [b""] if text in piece else rests:
                tail = tokenizer.encode(rest.decode(errors="replace"), add_bos=False) if rest else []
                breakers[token].add(tuple(tail[:_BREAKER_TOKENS]))
    _found[tokenizer] = texts, breakers
    return breakers
