"""Turns the bytes of tokens into text that has only whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence

from puna.errors import PunaError


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        if not all(isinstance(stop, str) for stop in stops):
            raise PunaError("a stop string should be text")
        if "" in stops:
            raise PunaError("a stop string cannot be empty")
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.held = ""
        self.stopped = False

    def add(self, piece: bytes, last: bool = False) -> str:
        """The text that has become certain. It ends before a stop string, if one has appeared."""
        text = self.held + self._decoder.decode(piece, last)
        if not self._stops:
            return text
        # Of two stops, the one that is complete first wins, however the text is cut into tokens.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self.held = True, ""
            return text[: min(found)[1]]
        certain = len(text) if last else self._start_of_possible_stop(text)
        self.held = text[certain:]
        return text[:certain]

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
