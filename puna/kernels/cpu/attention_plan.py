"""Divides a step's attention into tasks of about equal length.

The plan does not depend on the number of threads, so neither does any bit of the result.
"""

from collections.abc import Sequence
from typing import NamedTuple

from puna.kernels.step import PAGE_TOKENS, Span, StepShape

_QUERY_ROWS = 96
"""Queries that share one pass over the cache. With their sums they fill at most 200 kB of L2."""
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
    table: int
    """Where the sequence's page table starts."""
    first_page: int
    end_page: int
    part: int
    """Where the block's sums wait to be merged."""
    parts: int
    """How many tasks the block is split into."""


def block_tokens(share: int) -> int:
    """Tokens in a block, when `share` query heads use each KV head."""
    return max(1, _QUERY_ROWS // share)


def most_tasks(room: StepShape, share: int) -> int:
    return room.tokens // block_tokens(share) + room.sequences + MOST_PARTS


def plan(step: Sequence[Span], share: int) -> tuple[list[Task], list[Task]]:
    """The tasks, longest first so that threads end together; and the first task of each split block."""
    size = block_tokens(share)
    blocks = []
    token = table = 0
    for span in step:
        for first in range(0, len(span.tokens), size):
            count = min(size, len(span.tokens) - first)
            pages = -(-(span.start + first + count) // PAGE_TOKENS)
            blocks.append(Task(token + first, count, span.start + first, table, 0, pages, 0, 1))
        token += len(span.tokens)
        table += len(span.pages)

    share_pages = max(_LEAST_SHARE_PAGES, -(-sum(block.end_page for block in blocks) // _SHARES))
    tasks, merges = [], []
    part = 0
    for block in blocks:
        pages = block.end_page
        parts = -(-pages // share_pages)
        if parts == 1:
            tasks.append(block)
            continue
        tasks += [
            Task(*block[:4], pages * i // parts, pages * (i + 1) // parts, part + i, parts)
            for i in range(parts)
        ]
        merges.append(tasks[-parts])
        part += parts
    tasks.sort(key=lambda task: task.tokens * (task.first_page - task.end_page))
    return tasks, merges
