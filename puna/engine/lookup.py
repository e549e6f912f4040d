"""Guesses that a text goes on as it did the last time that it ended in the same way."""

from array import array
from collections.abc import Iterator
from itertools import count
from operator import mul

import numpy as np

_LONGEST = 32
_USUAL = (0.0, 0.2, 0.35, 0.55, 0.75, 0.85, 0.9)
"""That a match foretells the next token, by the bits in its length, until experience says otherwise."""
_FADING = 0.95
_SCORED = 16
"""The most tokens to learn from, of those that came while nobody asked."""


class Lookup:
    """It scores each guess that it could have made, so learning that guesses fail costs no step anything."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = array("i", tokens)
        self._hits, self._tries = [0.0] * len(_USUAL), [0.0] * len(_USUAL)
        self._length = self._next = 0  # of the match, and the place after it
        self._search()

    def chances(self) -> Iterator[float]:
        """For each guess in turn, that it is right if those before it are."""
        self._catch_up()
        # Long matches are rare, so they are also judged by how all matches have done beside the usual.
        luck = min((sum(self._hits) + 1) / (sum(map(mul, self._tries, _USUAL)) + 1), 1)
        for length in count(self._length) if self._length else ():
            kind = min(length, _LONGEST).bit_length()
            yield (self._hits[kind] + 2 * luck * _USUAL[kind]) / (self._tries[kind] + 2)

    def guesses(self, most: int) -> list[int]:
        """A match that runs into the end of the text is a cycle."""
        following = self._tokens[self._next : self._next + most]
        return (following * most)[:most]

    def _catch_up(self) -> None:
        if len(self._tokens) - len(self._text) > _SCORED:
            self._text.extend(self._tokens[len(self._text) : -_SCORED])
            self._search()
        for token in self._tokens[len(self._text) :]:
            hit, kind = self._length and self._text[self._next] == token, self._length.bit_length()
            self._hits[kind] = self._hits[kind] * _FADING + hit
            self._tries[kind] = self._tries[kind] * _FADING + 1
            self._text.append(token)
            if hit:
                self._next, self._length = self._next + 1, min(self._length + 1, _LONGEST)
            else:
                self._search()

    def _search(self) -> None:
        """Find the longest end of the text that occurred before, and of its occurrences the latest."""
        text, self._length, self._next = np.frombuffer(self._text, np.int32), 0, len(self._text) - 1
        [starts] = (text[:-1] == text[-1]).nonzero()
        while len(starts) and self._length < _LONGEST:
            self._length += 1
            self._next = int(starts[-1]) + self._length
            starts = starts[int(starts[0] == 0) :] - 1
            starts = starts[text[starts] == text[-self._length - 1]]
