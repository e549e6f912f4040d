"""A step, which is a ragged batch of tokens, and the int32 buffer in which kernels find it."""

from collections.abc import Sequence
from typing import NamedTuple

PAGE_TOKENS = 64
"""Positions in one page of the cache."""


def first_page_read(start: int, window: int) -> int:
    """By a layer with this window, for a span from `start`. Kernels take up to two pages at once."""
    return max(0, start - window + 1) // (2 * PAGE_TOKENS) * 2


class Span(NamedTuple):
    """One sequence's share of a step."""

    tokens: Sequence[int]
    start: int
    """The position of the first token, which is also how many are in the cache already."""
    pages: Sequence[int]
    """The sequence's page table. It covers these tokens too."""
    logits: int
    """How many of the last tokens need logits."""
    causal: bool = True
    """Otherwise each of these tokens sees the later ones too."""
    window_pages: Sequence[int] = ()
    """The table of layers with a window, if it is not `pages`. Entries before `first_page_read` go unread."""
    slots: tuple[int, int] = (0, 0)
    """Recurrent layers read their state from the first slot, and leave it in the second, or the same."""


class StepShape(NamedTuple):
    """The sizes of a step, or the room that a record has for one."""

    tokens: int
    sequences: int
    logits: int
    pages: int
    """Entries in all the page tables together."""
    generating: bool
    """Every sequence brings exactly one token, and needs its logits."""

    @classmethod
    def of(cls, step: Sequence[Span]) -> "StepShape":
        tokens = logits = pages = 0
        for span in step:
            tokens += len(span.tokens)
            logits += span.logits
            pages += len(span.pages) + len(span.window_pages)
        return cls(tokens, len(step), logits, pages, tokens == logits == len(step))


class StepLayout(NamedTuple):
    """Where each array starts in a packed step, in int32s. The buffer opens with the token ids."""

    positions: int
    owners: int
    """For each token, the index of its sequence."""
    logit_rows: int
    """For each row of logits, the index of its token."""
    counts: int
    """The true numbers of tokens, sequences and logit rows, without padding."""
    query_starts: int
    """Sequence s brings the tokens from query_starts[s] up to query_starts[s + 1]."""
    lengths: int
    """Of each sequence, this step's tokens included."""
    causal: int
    table_starts: int
    """Position p of sequence s is in page pages[table_starts[s] + p // PAGE_TOKENS]."""
    window_starts: int
    """The same for layers with a window."""
    slots: int
    """Two for each sequence."""
    pages: int
    size: int

    @classmethod
    def of(cls, room: StepShape) -> "StepLayout":
        by_sequence = (room.sequences + 1, *[room.sequences] * 4, 2 * room.sequences)
        sizes = (*[room.tokens] * 3, room.logits, 3, *by_sequence, room.pages)
        return cls(*(sum(sizes[: i + 1]) for i in range(len(sizes))))


def pack(step: Sequence[Span], room: StepShape) -> list[int]:
    """The contents of the buffer, up to the last page in use.

    Padding tokens and logit rows are zeros; padding sequences have no tokens and no length.
    """
    tokens: list[int] = []
    positions: list[int] = []
    owners: list[int] = []
    logit_rows: list[int] = []
    query_starts, lengths, table_starts, window_starts = [0], [], [], []
    pages: list[int] = []
    for index, span in enumerate(step):
        length = span.start + len(span.tokens)
        tokens += span.tokens
        positions += range(span.start, length)
        owners += [index] * len(span.tokens)
        logit_rows += range(len(tokens) - span.logits, len(tokens))
        query_starts.append(len(tokens))
        lengths.append(length)
        table_starts.append(len(pages))
        pages += span.pages
        window_starts.append(len(pages) if span.window_pages else table_starts[-1])
        pages += span.window_pages
    no_tokens = [0] * (room.tokens - len(tokens))
    no_sequences = [0] * (room.sequences - len(step))
    return [
        *(tokens + no_tokens + positions + no_tokens + owners + no_tokens),
        *(logit_rows + [0] * (room.logits - len(logit_rows))),
        *(len(tokens), len(step), len(logit_rows)),
        *(query_starts + [len(tokens)] * len(no_sequences)),
        *(lengths + no_sequences + [span.causal for span in step] + no_sequences),
        *(table_starts + no_sequences + window_starts + no_sequences),
        *([slot for span in step for slot in span.slots] + 2 * no_sequences),
        *pages,
    ]
