"""The penalties for repeating oneself, as changes to the logits of a few tokens."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import lru_cache, partial
from weakref import WeakKeyDictionary, proxy

from puna.kernels.draws import NO_PENALTY, Penalties
from puna.models.tokenizer import Tokenizer, check_text

Breakers = Mapping[int, set[tuple[int, ...]]]
"""For each token in which a breaker starts, the tokens that may complete it."""

_BREAKER_BYTES, _BREAKER_TOKENS = 40, 20
_INDEXED = 4
"""Repetitions are found by at most this many of their last tokens."""
_LOG_OF_MOST = 55.0
"""Keeps a penalty within f32."""
_found: WeakKeyDictionary[Tokenizer, Callable[[tuple[str, ...]], Breakers]] = WeakKeyDictionary()


class _Window(ABC):
    """The last `size` tokens of a growing text; -1 is all. Only those that enter or leave cost anything."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._tokens: list[int] = []
        self._start = self._end = self._certain = 0

    def _follow(self, tokens: list[int], guesses: Sequence[int]) -> None:
        """`tokens` goes on from what it was at the last call, whose guesses are taken back."""
        if (kept := min(self._certain, len(tokens))) < self._end:
            self._move(kept)
        self._tokens[kept:] = *tokens[kept:], *guesses
        self._certain = len(tokens)
        self._move(len(self._tokens))

    def _move(self, end: int) -> None:
        old_start, old_end = self._start, self._end
        self._start, self._end = start, end = max(end - self._size, 0) if self._size >= 0 else 0, end
        for place in *range(old_start, min(old_end, start)), *range(max(end, old_start), old_end):
            self._count(place, -1)
        for place in *range(start, min(end, old_start)), *range(max(old_end, start), end):
            self._count(place, 1)

    @abstractmethod
    def _count(self, place: int, change: int) -> None:
        """The token at this place enters the window, or with -1 leaves it."""


class Tally(_Window):
    """A token pays for being in the window, and for each time."""

    def __init__(self, size: int, repeat: float, presence: float, frequency: float) -> None:
        super().__init__(size)
        self._repeat, self._presence, self._frequency = repeat, presence, frequency
        self._counts: Counter[int] = Counter()
        self._penalties = Penalties()

    def penalties(self, tokens: list[int], guesses: Sequence[int]) -> Penalties:
        self._follow(tokens, guesses)
        return self._penalties.copy()

    def _count(self, place: int, change: int) -> None:
        token = self._tokens[place]
        count = self._counts[token] = self._counts.get(token, 0) + change
        if count:
            self._penalties[token] = self._repeat, self._presence + count * self._frequency
        else:
            del self._penalties[token]


class Dry(_Window):
    """ "Don't repeat yourself": a token pays by the length of the repetition that it would carry on."""

    def __init__(self, size: int, multiplier: float, base: float, allowed: int, breakers: Breakers) -> None:
        super().__init__(size)
        self._multiplier, self._rate, self._allowed = multiplier, math.log(base), allowed
        self._breakers = breakers
        self._dearest = allowed + (math.ceil(_LOG_OF_MOST / self._rate) if self._rate else 0)
        self._places: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)  # by what they follow

    def add_to(
        self, penalties: MutableMapping[int, tuple[float, float]], tokens: list[int], guesses: Sequence[int]
    ) -> None:
        self._follow(tokens, guesses)
        if not (longest := self._repetitions()):
            return
        if (limit := self._since_breaker(max(longest.values()))) < self._allowed:
            return
        for token, length in longest.items():
            if () not in self._breakers.get(token, ()):
                growth = min((min(length, limit) - self._allowed) * self._rate, _LOG_OF_MOST)
                factor, amount = penalties.get(token, NO_PENALTY)
                penalties[token] = factor, amount + self._multiplier * math.exp(growth)

    def _repetitions(self) -> dict[int, int]:
        """For each token, the longest end of the text that it has followed before."""
        tokens, start, end = self._tokens, self._start, self._end
        longest: dict[int, int] = {}
        for place in sorted(self._places.get(self._before(end), ()), reverse=True):
            most, best = min(place - start, self._dearest), longest.get(tokens[place], self._allowed - 1)
            if place > start and most > best:
                length = 0
                while length < most and tokens[place - length - 1] == tokens[end - length - 1]:
                    length += 1
                if length > best:
                    longest[tokens[place]] = length
        return longest

    def _since_breaker(self, most: int) -> int:
        tokens, end = self._tokens, self._end
        for after in range(end, max(self._start, end - most - _BREAKER_TOKENS), -1):
            tails = self._breakers.get(tokens[after - 1], ())
            if whole := [len(tail) for tail in tails if tuple(tokens[after : after + len(tail)]) == tail]:
                return end - after - max(whole)
        return most

    def _before(self, place: int) -> tuple[int, ...]:
        return tuple(self._tokens[max(place - min(self._allowed, _INDEXED), 0) : place])

    def _count(self, place: int, change: int) -> None:
        places = self._places[before := self._before(place)]
        (places.add if change > 0 else places.remove)(place)
        if not places:
            del self._places[before]


def find_breakers(tokenizer: Tokenizer, texts: tuple[str, ...]) -> Breakers:
    """This reads the whole vocabulary, so the latest answers are kept."""
    if tokenizer not in _found:
        _found[tokenizer] = lru_cache(16)(partial(_search, proxy(tokenizer)))
    return _found[tokenizer](texts)


def _search(tokenizer: Tokenizer, texts: tuple[str, ...]) -> Breakers:
    pieces = [tokenizer.piece(token, special=True) for token in range(tokenizer.size)] if texts else []
    breakers = defaultdict(set)
    for text in {check_text(text).encode()[:_BREAKER_BYTES] for text in texts}:
        for token, piece in [(token, piece) for token, piece in enumerate(pieces) if text[0] in piece]:
            rests = [text[cut:] for cut in range(1, len(text)) if piece.endswith(text[:cut])]
            for rest in [b""] if text in piece else rests:
                tail = tokenizer.encode(rest.decode(errors="replace"), add_bos=False) if rest else []
                breakers[token].add(tuple(tail[:_BREAKER_TOKENS]))
    return breakers
