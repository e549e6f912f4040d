"""Plain text to tokens, by merging neighbouring pieces; and a token's spelling back to bytes.

The merge loop is ours because it needs only a dictionary, where the `tokenizers` package first spends longer
building its tables than a model takes to load. Each distinct word of a text is merged once.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from heapq import heappop, heappush

from puna.models.pretokenizers import PRETOKENIZERS
from puna.models.source import ModelSource

SPACE = "\u2581"
"""SentencePiece's stand-in for a space."""

# Byte-level vocabularies spell a byte as its Latin-1 character or, if that is invisible, from U+0100 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_SHOW = {byte: 256 + index for index, byte in enumerate(_INVISIBLE)}
_HIDE = {shown: byte for byte, shown in _SHOW.items()}

Rank = Callable[[str, str], float | None]
"""Of a pair of pieces: the lowest merges first, and None never does."""


def merge(word: str, rank: Rank) -> list[str]:
    """The pieces left when no pair can merge. Of pairs with equal rank, the leftmost goes first."""
    pieces = [*word, ""]  # by the index of their first character; emptied when merged into the one before
    previous = list(range(-1, len(word)))
    ranks: list[float | None] = [None] * len(pieces)  # of the pair that starts there
    # Heaps of places, by rank, and a heap of those ranks. One heap of all pairs is slow for a long word.
    places: dict[float, list[int]] = {}
    queue: list[float] = []

    def offer(left: int, right: int) -> None:
        order = ranks[left] = rank(pieces[left], pieces[right]) if left >= 0 and pieces[right] else None
        if order in places:
            heappush(places[order], left)
        elif order is not None:
            places[order] = [left]
            heappush(queue, order)

    for index in range(1, len(word)):
        offer(index - 1, index)
    while queue:
        left = heappop(places[order := queue[0]])
        if not places[order]:
            del places[heappop(queue)]
        if ranks[left] == order:
            right = left + len(pieces[left])
            after = right + len(pieces[right])
            pieces[left] += pieces[right]
            pieces[right], ranks[right], previous[after] = "", None, left
            offer(previous[left], left)
            offer(left, after)
    return [piece for piece in pieces if piece]


class Scheme(ABC):
    """One kind of vocabulary. Tables are built on first use, since benchmarks never encode."""

    add_bos = True
    """For files that do not say."""
    lists_merges = True

    def __init__(self, source: ModelSource) -> None:
        self._spellings = source.texts("tokenizer.ggml.tokens")
        self._merges = source.texts("tokenizer.ggml.merges") if self.lists_merges else []

    @abstractmethod
    def words(self, text: str) -> Iterable[str]:
        """Parts of a text without special tokens, such that no token spans two of them."""

    @abstractmethod
    def pieces(self, word: str) -> list[str]: ...

    def encode(self, word: str) -> list[int]:
        ids = self._ids
        tokens = []
        for piece in self.pieces(word):
            if piece in ids:
                tokens.append(ids[piece])
            else:
                tokens += [ids[byte] for byte in self._bytes_of(piece) if byte in ids]
        return tokens

    def decode(self, spelling: str) -> bytes:
        return spelling.replace(SPACE, " ").encode("utf-8", "surrogateescape")

    def _bytes_of(self, piece: str) -> Iterable[str]:
        return [f"<0x{byte:02X}>" for byte in piece.encode()]

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(zip(self._spellings, range(len(self._spellings)), strict=True))

    @cached_property
    def _listed_rank(self) -> Rank:
        ranks = dict(zip(reversed(self._merges), range(len(self._merges), 0, -1), strict=True))
        return lambda first, second: ranks.get(f"{first} {second}")

    @cached_property
    def _boundary(self) -> re.Pattern[str]:
        """Before a space, unless some token has a space after the same character."""
        joiners = {
            part[-1:] or SPACE for s in self._spellings if SPACE in s[1:] for part in s.split(SPACE)[:-1]
        }
        return re.compile(f"(?={SPACE})(?<![{re.escape(''.join({SPACE, *joiners}))}])")


class ByteLevel(Scheme):
    """BPE on UTF-8 bytes, within the words that a pre-tokenizer finds."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        if "tokenizer.ggml.pre" not in source.metadata:
            raise source.error(
                "tokenizer.ggml.pre is missing, so text would be split wrongly; get a newer GGUF of the model"
            )
        if (name := source.text("tokenizer.ggml.pre")) not in PRETOKENIZERS:
            raise source.error(f"the pre-tokenizer {name!r} is not supported")
        self._family = PRETOKENIZERS[name]
        self.add_bos = self._family.add_bos

    def words(self, text: str) -> Iterable[str]:
        return self._split(text)

    def pieces(self, word: str) -> list[str]:
        word = word.encode().decode("latin-1").translate(_SHOW)
        return [word] if self._family.whole_words and word in self._ids else merge(word, self._listed_rank)

    def decode(self, spelling: str) -> bytes:
        try:
            return spelling.translate(_HIDE).encode("latin-1")
        except UnicodeEncodeError:  # a token added as plain text
            return spelling.encode("utf-8", "surrogateescape")

    def _bytes_of(self, piece: str) -> Iterable[str]:
        return piece

    @cached_property
    def _split(self) -> Callable[[str], list[str]]:
        return self._family.splitter()


class SentencePiece(Scheme):
    """BPE on characters: any pair that spells a token may merge, the highest score first."""

    lists_merges = False

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self._prefix = SPACE if source.flag("tokenizer.ggml.add_space_prefix", True) else ""
        self._scores = source.numbers("tokenizer.ggml.scores", len(self._spellings))

    def words(self, text: str) -> Iterable[str]:
        return self._boundary.split(self._prefix + text.replace(" ", SPACE))

    def pieces(self, word: str) -> list[str]:
        return merge(word, self._rank)

    @cached_property
    def _rank(self) -> Rank:
        ranks = dict(zip(self._spellings, (-self._scores.astype(float)).tolist(), strict=True))
        return lambda first, second: ranks.get(first + second)


class Gemma4(Scheme):
    """BPE on characters with listed merges, a line at a time."""

    def words(self, text: str) -> Iterable[str]:
        lines = re.findall(r"[^\n]+|\n+", text.replace(" ", SPACE))
        return [word for line in lines for word in self._boundary.split(line) if word]

    def pieces(self, word: str) -> list[str]:
        return [word] if word[0] == "\n" and word in self._ids else merge(word, self._listed_rank)


SCHEMES: dict[str, type[Scheme]] = {"gpt2": ByteLevel, "llama": SentencePiece, "gemma4": Gemma4}
"""By the value of tokenizer.ggml.model."""
