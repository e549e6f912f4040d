"""One sequence's hold on the cache: its pages, the pages of its window, and its recurrent state."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from puna.engine.pages import pages_for
from puna.kernels.step import PAGE_TOKENS, Span, first_page_read

if TYPE_CHECKING:
    from puna.engine.cache import Cache, Group

WINDOW_SLACK = 32
"""Tokens by which a sequence can always go back without missing a page of its window."""


def window_pages_for(lengths: Sequence[int], window: int, step_tokens: int) -> int:
    """The most that sequences of these lengths hold together."""
    each = pages_for(window + WINDOW_SLACK + step_tokens) + 2
    return sum(min(pages_for(length), each) for length in lengths)


class Hold:
    """A sequence grows by `span` and `advance`. Its forks share what it has, and copy before they write."""

    def __init__(self, cache: "Cache") -> None:
        self._cache = cache
        self._empty()
        cache.holds.add(self)

    def _empty(self) -> None:
        self.length = 0
        """How many tokens are in the cache."""
        self.pages: list[int] = []
        self._window_pages: list[int] = []
        self._first = 0  # the window's pages before this one have been given back
        self._states: dict[int, int] = {}  # position: slot
        self._next_slot: int | None = None  # where the latest span leaves its state
        self._guest = False  # another sequence may go on filling the last page

    @property
    def spoiled(self) -> bool:
        """A span that was never advanced may have overwritten its state."""
        return self._next_slot is not None and self.length not in self._states

    def cover(self, length: int) -> None:
        """Take the pages for so many tokens."""
        if (missing := pages_for(length) - len(self.pages)) > 0:
            self.pages += self._cache.take(self._cache.full, missing)

    def move_out(self) -> None:
        """Copy a last page that is shared, as the next span would."""
        if self._guest:
            self._own(self._cache.full, self.pages)
            self._own(self._cache.windowed, self._window_pages)
            self._guest = False

    def span(self, tokens: Sequence[int], logits: int, certain: int | None = None) -> Span:
        """For the next `tokens`. With `certain`, at most `length`, it can be rewound that far afterwards."""
        cache, start = self._cache, self.length
        count = pages_for(start + len(tokens))
        self.move_out()
        if count > len(self.pages):
            self.cover(start + len(tokens))
        if cache.window:
            self._slide(start if certain is None else certain, count)
        slots = self._slots(certain) if cache.recurrent.layers else (0, 0)
        return Span(tokens, start, self.pages[:count], logits, True, self._window_pages[:count], slots)

    def advance(self, span: Span) -> None:
        """Count the latest span as cached. It has been queued, or will be before any later one."""
        assert span.start == self.length
        self.length += len(span.tokens)
        if self._next_slot is not None:
            self._states[self.length], self._next_slot = self._next_slot, None

    def reach(self, length: int) -> int:
        """The latest position, up to `length`, from which this sequence could go on."""
        cache, length = self._cache, min(length, self.length)
        if cache.recurrent.layers:
            length = max((position for position in self._states if position <= length), default=0)
        return 0 if cache.window and first_page_read(length, cache.window) < self._first else length

    def fork(self, length: int) -> "Hold":
        """Another sequence, with as many of the first `length` tokens as are in `reach`."""
        cache, fork = self._cache, Hold(self._cache)
        if length := self.reach(length):
            fork.length, count = length, pages_for(length)
            fork.pages, fork._window_pages = self.pages[:count], self._window_pages[:count]
            fork._first = max(self._first, first_page_read(length - WINDOW_SLACK, cache.window or length))
            fork._states = {length: self._states[length]} if self._states else {}
            fork._guest = length % PAGE_TOKENS > 0
            for group, units in fork._units():
                group.share(units)
        return fork

    def rewind(self, length: int) -> None:
        """Go back to `reach(length)`. No fork of this sequence may be longer."""
        if not (length := self.reach(length)):
            self._give_back()
        self.length = length
        self._keep_states(0, length)

    def release(self) -> None:
        self._give_back()
        self._cache.holds.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _units(self) -> list[tuple["Group", list[int]]]:
        cache, pending = self._cache, [] if self._next_slot is None else [self._next_slot]
        return [
            (cache.full, self.pages),
            (cache.windowed, self._window_pages[self._first :]),
            (cache.recurrent, [*self._states.values(), *pending]),
        ]

    def _give_back(self) -> None:
        units = self._units()
        self._empty()
        for group, held in units:
            group.release(reversed(held))

    def _own(self, group: "Group", table: list[int]) -> None:
        index = self.length // PAGE_TOKENS
        if table and group.holders[shared := table[index]] > 1:
            [page] = self._cache.take(group, 1)
            self._cache.copy(group, page, shared)
            table[index] = page
            group.release([shared])

    def _slide(self, certain: int, count: int) -> None:
        cache, had = self._cache, self._first
        if (first := first_page_read(certain - WINDOW_SLACK, cache.window)) > had:
            self._first = first
            cache.windowed.release(self._window_pages[had:first])
        if (missing := count - len(self._window_pages)) > 0:
            self._window_pages += cache.take(cache.windowed, missing)

    def _slots(self, certain: int | None) -> tuple[int, int]:
        group, start = self._cache.recurrent, self.length
        if len(self._states) > 1 or self._next_slot is not None:
            oldest = start if certain is None or certain == start else self.reach(certain)
            self._keep_states(oldest, start)
        if start and certain is None and group.holders[self._states[start]] == 1:
            self._next_slot = self._states.pop(start)  # a step that is interrupted spoils it
        else:
            [self._next_slot] = self._cache.take(group, 1)
        return self._states.get(start, self._next_slot), self._next_slot

    def _keep_states(self, first: int, last: int) -> None:
        dropped = [] if self._next_slot is None else [self._next_slot]
        dropped += [self._states.pop(at) for at in list(self._states) if not first <= at <= last]
        self._next_slot = None
        self._cache.recurrent.release(dropped)


class Outline:
    """Stands in for a hold where only the shapes of the steps matter."""

    def __init__(self, cache: "Cache", length: int = 0) -> None:
        self._windowed, self.length = bool(cache.window), length

    def span(self, tokens: Sequence[int], logits: int) -> Span:
        pages = range(pages_for(self.length + len(tokens)))
        return Span(tokens, self.length, pages, logits, True, pages if self._windowed else ())

    def advance(self, span: Span) -> None:
        self.length += len(span.tokens)


class Feed(NamedTuple):
    """Tokens to add to a sequence, of which the last few need logits."""

    hold: Hold | Outline
    tokens: Sequence[int]
    logits: int


def chunked(feeds: Iterable[Feed], step_tokens: int) -> Iterator[list[Span]]:
    """Fill steps of at most `step_tokens`, in order. Each is to be queued before the next is asked for."""
    step: list[Span] = []
    budget = step_tokens
    for hold, tokens, logits in feeds:
        done = 0
        while done < len(tokens):
            piece = tokens[done : done + budget]
            done += len(piece)
            budget -= len(piece)
            step.append(hold.span(piece, min(max(logits - (len(tokens) - done), 0), len(piece))))
            hold.advance(step[-1])
            if not budget:
                yield step
                step, budget = [], step_tokens
    if step:
        yield step
