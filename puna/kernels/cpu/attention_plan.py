"""Divides a step's attention into tasks of about equal length.

The plan does not depend on the number of threads, so neither does any bit of the result.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from puna.kernels.rounding import ceil_div
from puna.kernels.step import PAGE_TOKENS, Span, StepShape

_QUERY_ROWS = 96
"""Queries that share one pass over the cache. With their sums they fill 100 kB of L2 at heads of 128."""
_SHARES = 32
_LEAST_SHARE_PAGES = 8

MOST_PARTS = 2 * _SHARES
"""Only a block longer than a share is split, so its parts are longer than half a share on average."""


class Task(NamedTuple):
    """A block of one sequence's queries against a run of its pages, for each KV head."""

    token: int
    """The first query's index in the step."""
    tokens: int
    position: int
    """Of the first query."""
    open_end: int
    """Queries see the keys before this position even if they come later: 0 in a causal sequence."""
    table: int
    """Where the sequence's page table starts."""
    first_page: int
    end_page: int
    part: int
    """Where the block's sums wait to be merged."""
    parts: int
    """How many tasks the block is split into."""
    leads: bool
    """The block's first task, which does what must happen once: it fills the cache and counts the sinks."""

    @property
    def pages(self) -> int:
        return self.end_page - self.first_page


def block_tokens(share: int) -> int:
    """Tokens in a block, when `share` query heads use each KV head."""
    return max(1, _QUERY_ROWS // share)


def most_tasks(room: StepShape, share: int) -> int:
    return room.tokens // block_tokens(share) + room.sequences + MOST_PARTS


def _blocks(step: Sequence[Span], share: int, window: int) -> Iterator[Task]:
    """Each with just the pages in which one of its queries sees a key."""
    size = block_tokens(share)
    token = table = 0
    for span in step:
        length = span.start + len(span.tokens)
        open_end, reach = 0 if span.causal else length, window or length
        own_table = table + len(span.pages) if window and span.window_pages else table
        for position in range(span.start, length, size):
            count = min(size, length - position)
            last = position + count - 1
            first_key, last_key = max(0, position - reach + 1), min(max(last, open_end - 1), last + reach - 1)
            pages = first_key // PAGE_TOKENS, last_key // PAGE_TOKENS + 1
            yield Task(token, count, position, open_end, own_table, *pages, part=0, parts=1, leads=True)
            token += count
        table += len(span.pages) + len(span.window_pages)


def plan(step: Sequence[Span], share: int, window: int = 0) -> tuple[list[Task], list[Task]]:
    """The tasks, longest first so that threads end together; and the first task of each split block."""
    blocks = list(_blocks(step, share, window))
    share_pages = max(_LEAST_SHARE_PAGES, ceil_div(sum(block.pages for block in blocks), _SHARES))
    tasks, merges = [], []
    part = 0
    for block in blocks:
        parts = ceil_div(block.pages, share_pages)
        if parts == 1:
            tasks.append(block)
            continue
        cuts = [block.first_page + block.pages * i // parts for i in range(parts + 1)]
        tasks += [Task(*block[:5], cuts[i], cuts[i + 1], part + i, parts, i == 0) for i in range(parts)]
        merges.append(tasks[-parts])
        part += parts
    tasks.sort(key=lambda task: -task.tokens * task.pages)
    return tasks, merges
