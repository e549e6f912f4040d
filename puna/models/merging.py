"""Plain text to tokens, by merging neighbouring pieces; and a token's spelling back to bytes.

The merge loop is ours because it needs only to find strings in the file's lists, where the `tokenizers`
package first spends longer building its tables than a model takes to load. Each distinct word of a text is
merged once.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from heapq import heappop, heappush

from puna.models.pretokenizers import PRETOKENIZERS
from puna.models.source import ModelSource
from puna.models.strings import Places, Strings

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
    """One kind of vocabulary."""

    add_bos = True
    """For files that do not say."""
    lists_merges = True

    def __init__(self, source: ModelSource) -> None:
        self.spellings = Strings.of(source.texts("tokenizer.ggml.tokens"))
        self.ids = Places(self.spellings)
        merges = source.texts("tokenizer.ggml.merges") if self.lists_merges else []
        self._merges = Places(Strings.of(merges), first=True)

    @abstractmethod
    def words(self, text: str) -> Iterable[str]:
        """Parts of a text without special tokens, such that no token spans two of them."""

    @abstractmethod
    def pieces(self, word: str) -> list[str]: ...

    def encode(self, word: str) -> list[int]:
        find = self.ids.find
        tokens = []
        for piece in self.pieces(word):
            if (token := find(piece)) is not None:
                tokens.append(token)
            else:
                tokens += [byte for byte in map(find, self._bytes_of(piece)) if byte is not None]
        return tokens

    def decode(self, spelling: str) -> bytes:
        return spelling.replace(SPACE, " ").encode("utf-8", "surrogateescape")

    def _bytes_of(self, piece: str) -> Iterable[str]:
        return [f"<0x{byte:02X}>" for byte in piece.encode()]

    def _rank(self, first: str, second: str) -> float | None:
        return self._merges.find(f"{first} {second}")

    @cached_property
    def _boundary(self) -> re.Pattern[str]:
        """Before a space, unless some token has a space after the same character."""
        packed = self.spellings.packed.decode(errors="replace")  # a zero stands before each token
        joiners = {"\0", *re.findall(f"{SPACE}(?<=([^\0]){SPACE})", packed)}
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
        whole = self._family.whole_words and self.ids.find(word) is not None
        return [word] if whole else merge(word, self._rank)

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
        self._ranks: list[float] = (
            -source.numbers("tokenizer.ggml.scores", len(self.spellings)).astype(float)
        ).tolist()

    def words(self, text: str) -> Iterable[str]:
        return self._boundary.split(self._prefix + text.replace(" ", SPACE))

    def pieces(self, word: str) -> list[str]:
        return merge(word, self._rank)

    def _rank(self, first: str, second: str) -> float | None:
        token = self.ids.find(first + second)
        return None if token is None else self._ranks[token]


class Gemma4(Scheme):
    """BPE on characters with listed merges, a line at a time."""

    def words(self, text: str) -> Iterable[str]:
        lines = re.findall(r"[^\n]+|\n+", text.replace(" ", SPACE))
        return [word for line in lines for word in self._boundary.split(line) if word]

    def pieces(self, word: str) -> list[str]:
        return [word] if word[0] == "\n" and self.ids.find(word) is not None else merge(word, self._rank)


SCHEMES: dict[str, type[Scheme]] = {"gpt2": ByteLevel, "llama": SentencePiece, "gemma4": Gemma4}
"""By the value of tokenizer.ggml.model."""
