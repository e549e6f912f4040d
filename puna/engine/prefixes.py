"""Sequences that are kept in the cache for later requests that start alike."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from puna.engine.hold import Hold

MOST_PREFIXES = 256
TOKEN_BYTES = 4

Text = bytes
"""Token ids, packed so that comparing them is quick."""


def text_of(tokens: Sequence[int]) -> Text:
    return array("i", tokens).tobytes()


def common_length(one: Text, other: Text) -> int:
    count = min(len(one), len(other)) // TOKEN_BYTES
    differs = np.frombuffer(one, np.int32, count) != np.frombuffer(other, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


class Prefixes:
    def __init__(self) -> None:
        self._holds: dict[Text, Hold] = {}  # the least recently used first
        self._uses: Counter[Hold] = Counter()

    def __len__(self) -> int:
        return len(self._holds)

    def __iter__(self) -> Iterator[Hold]:
        return iter(self._holds.values())

    def keep(self, text: Text, hold: Hold) -> None:
        """Remember as much of `text` as `hold` has, in place of the prefixes that it can stand in for."""
        fork = hold.fork(len(text) // TOKEN_BYTES)
        if not fork.length:
            fork.release()
            return
        text = text[: fork.length * TOKEN_BYTES]
        for known in list(filter(text.startswith, self._holds)):
            if fork.reach(length := self._holds[known].length) == length:
                self._forget(known)
        self._holds[text] = fork
        if len(self._holds) > MOST_PREFIXES:
            self.forget_oldest()

    def forget_oldest(self, sparing: bool = False) -> bool:
        """`sparing` keeps a conversation's last two, and the last two that several requests have used."""
        texts = list(self._holds)
        if sparing:
            popular = [text for text in texts if self._uses[self._holds[text]] > 1][-2:]
            texts = [text for text in texts[:-2] if text not in popular]
        if texts:
            self._forget(texts[0])
        return bool(texts)

    def _forget(self, text: Text) -> None:
        hold = self._holds.pop(text)
        self._uses.pop(hold, None)
        hold.release()

    def find(self, text: Text, running: Iterable[tuple[Text, Hold]], least: int) -> tuple[Hold | None, int]:
        """The hold that reaches furthest into `text`, at `least` so far, and how far the texts agree."""
        best, length, probe = None, 0, text[: least * TOKEN_BYTES]
        for known, hold in (*reversed(self._holds.items()), *running):
            if known.startswith(probe):
                common = common_length(known, text)
                if (reach := hold.reach(common)) >= least:
                    best, length, least = (known, hold), common, reach + 1
                    probe = text[: least * TOKEN_BYTES]
        if best is None:
            return None, 0
        if self._holds.get(best[0]) is best[1]:
            self._holds[best[0]] = self._holds.pop(best[0])
            self._uses[best[1]] += 1
        return best[1], length

    def texts(self) -> Iterable[Text]:
        return self._holds.keys()
