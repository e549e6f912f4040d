"""What a request has written for its reader: text, and the log-probabilities that go with it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from puna.engine.text_stream import TextStream
from puna.kernels.draws import Odds


class Alternative(NamedTuple):
    id: int
    bytes: bytes
    logprob: float


class TokenLogprob(NamedTuple):
    """By the model alone, before biases, penalties, constraints and temperature."""

    id: int
    bytes: bytes
    logprob: float
    offset: int
    """Of the token's first character in the answer."""
    top: list[Alternative]
    """The likeliest tokens at this place, in order."""


class Piece(NamedTuple):
    text: str
    logprobs: Sequence[TokenLogprob]
    """Of the tokens that start within the text."""


class Answer:
    def __init__(self, stops: Sequence[str], spell: Callable[[int], bytes]) -> None:
        self.stream, self._spell = TextStream(stops), spell
        self.unread: deque[Piece] = deque()
        self.logprobs: list[TokenLogprob] = []
        self._held: list[TokenLogprob] = []
        self._length = 0

    def add(self, token: int, odds: Odds | None, last: bool) -> bool:
        """Whether there is more to read."""
        piece = self._spell(token)
        if odds:
            top = [Alternative(other, self._spell(other), logprob) for other, logprob in odds.top]
            self._held.append(
                TokenLogprob(token, piece, odds.drawn, self._length + len(self.stream.held), top)
            )
        if not (text := self.stream.add(piece, last)):
            return False
        self._length += len(text)
        released: Sequence[TokenLogprob] = ()
        if self._held:
            released = [record for record in self._held if record.offset < self._length]
            del self._held[: len(released)]
            self.logprobs += released
        self.unread.append(Piece(text, released))
        return True
