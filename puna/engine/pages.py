"""Who holds which page of the cache. Full pages can be found again by their text, and so be shared."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from puna.errors import OutOfMemoryError
from puna.kernels.rounding import ceil_div
from puna.kernels.step import PAGE_TOKENS

SPARE_PAGES = 8
"""The least that the cache grows beyond the need, since growing means recording again."""


def pages_for(tokens: int) -> int:
    return ceil_div(tokens, PAGE_TOKENS)


class PagePool:
    """A page is free, held by one or more sequences, or idle: not held, but still worth finding."""

    def __init__(self, resize: Callable[[int], None]) -> None:
        """`resize` makes the cache that many pages long, or raises `OutOfMemoryError`."""
        self._resize = resize
        self.size = 0
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: dict[int, None] = {}  # an ordered set, the longest idle first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def take(self, count: int) -> list[int]:
        """Pages to write to. Idle ones are given up before the cache grows."""
        if (shortage := count - len(self._free) - len(self._idle)) > 0:
            self._grow(self.size + shortage)
        while len(self._free) < count:
            page = next(iter(self._idle))
            del self._idle[page], self._page_of[self._digest_of.pop(page)]
            self._free.append(page)
        pages = [self._free.pop() for _ in range(count)]
        self._holders.update(dict.fromkeys(pages, 1))
        self._check()
        return pages

    @contextmanager
    def leased(self, count: int) -> Iterator[list[int]]:
        pages = self.take(count)
        try:
            yield pages
        finally:
            self.release(pages)

    def borrow(self, tokens: Sequence[int]) -> list[int]:
        """The published pages that hold the start of `tokens`. They are only for reading."""
        pages = []
        for digest in _digests(tokens):
            if (page := self._page_of.get(digest)) is None:
                break
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
            pages.append(page)
        self._check()
        return pages

    def publish(self, tokens: Sequence[int], pages: Iterable[int]) -> None:
        """Let others borrow those of `pages` that `tokens` have filled."""
        for digest, page in zip(_digests(tokens), pages, strict=False):
            if digest not in self._page_of:
                assert page in self._holders and page not in self._digest_of
                self._page_of[digest], self._digest_of[page] = page, digest

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a text's end is given up before its start
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        self._check()

    def _grow(self, need: int) -> None:
        size = max(need + SPARE_PAGES, self.size * 3 // 2)
        try:
            self._resize(size)
        except OutOfMemoryError:
            self._resize(size := need)
        self._free[:0] = reversed(range(self.size, size))
        self.size = size

    def _check(self) -> None:
        assert len(self._free) + len(self._holders) + len(self._idle) == self.size
        assert len(self._page_of) == len(self._digest_of) >= len(self._idle)


def _digests(tokens: Sequence[int]) -> Iterator[bytes]:
    """For each full page, a hash of all the tokens up to its end."""
    text = hashlib.sha256()
    for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
        text.update(array("i", tokens[end - PAGE_TOKENS : end]))
        yield text.digest()
