"""Decides whose tokens go into each step, and keeps their page tables. It never touches a tensor."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from puna.engine.pages import PagePool, pages_for
from puna.errors import OutOfMemoryError
from puna.kernels.step import PAGE_TOKENS, Span

MAX_SEQUENCES = 64


@dataclass(eq=False)
class Job:
    """One sequence, as the scheduler sees it."""

    tokens: list[int]
    """The prompt, then what has been generated."""
    max_length: int
    shares_prefix: bool
    cached: int = 0
    """How many of the tokens have their keys and values in `pages`."""
    pages: list[int] = field(default_factory=list)


J = TypeVar("J", bound=Job)


class NoRoomError(Exception):
    """`job` does not fit in the cache even alone."""

    def __init__(self, job: Job, cause: OutOfMemoryError) -> None:
        self.job, self.cause = job, cause


class Scheduler(Generic[J]):
    """First come, first served. When pages run out, the latest jobs wait, and compute their past again."""

    def __init__(self, pool: PagePool, step_tokens: int) -> None:
        self._pool = pool
        self._step_tokens = step_tokens
        self.waiting: deque[J] = deque()
        self.running: list[J] = []
        self._full = False  # the cache cannot grow, so nobody is admitted until a job leaves

    def plan(self) -> dict[J, Span]:
        """The next step. Jobs that generate come first, since they were admitted first."""
        plan: dict[J, Span] = {}
        budget = self._step_tokens
        while budget and (len(plan) < len(self.running) or self._admit()):
            job = self.running[len(plan)]
            try:
                self._cover(job, len(job.tokens))
            except OutOfMemoryError as error:
                if len(self.running) == 1:
                    raise NoRoomError(job, error) from error
                self._preempt(self.running[-1])
                continue
            tokens = job.tokens[job.cached : job.cached + budget]
            end = job.cached + len(tokens)
            plan[job] = Span(tokens, job.cached, job.pages[: pages_for(end)], int(end == len(job.tokens)))
            budget -= len(tokens)
        return plan

    def plan_ahead(self, drawing: list[J]) -> dict[J, Span]:
        """The step after the tokens now being drawn, with blanks for them; nothing if other work is due."""
        if drawing != self.running or self._may_admit():
            return {}
        plan = {}
        for job in drawing:
            position = len(job.tokens)
            if position + 1 >= job.max_length:
                return {}
            try:
                self._cover(job, position + 1)
            except OutOfMemoryError:
                return {}
            plan[job] = Span((0,), position, job.pages[:], 1)
        return plan

    def advance(self, job: J, span: Span) -> None:
        """Count a span that has been queued, and whose tokens are all known, as cached."""
        job.cached = span.start + len(span.tokens)
        if job.shares_prefix and job.cached // PAGE_TOKENS > span.start // PAGE_TOKENS:
            self._pool.publish(job.tokens[: job.cached], job.pages)

    def remove(self, job: J) -> None:
        """A step that ran ahead for `job` needs no more undoing: what it wrote is in no published page."""
        if job in self.waiting:
            self.waiting.remove(job)
        else:
            self._release(job)
        self._full = False

    def _may_admit(self) -> bool:
        return bool(self.waiting) and not self._full and len(self.running) < MAX_SEQUENCES

    def _admit(self) -> bool:
        if not self._may_admit():
            return False
        job = self.waiting.popleft()
        if job.shares_prefix:
            job.pages = self._pool.borrow(job.tokens[:-1])  # the last token must run, for its logits
            job.cached = len(job.pages) * PAGE_TOKENS
        self.running.append(job)
        return True

    def _cover(self, job: J, length: int) -> None:
        if (missing := pages_for(length) - len(job.pages)) > 0:
            job.pages += self._pool.take(missing)

    def _preempt(self, job: J) -> None:
        self._release(job)
        self.waiting.appendleft(job)
        self._full = True

    def _release(self, job: J) -> None:
        self.running.remove(job)
        self._pool.release(job.pages)
        job.pages, job.cached = [], 0
