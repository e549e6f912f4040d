"""Decides whose tokens go into each step, and where each sequence starts. It never touches a tensor."""

from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Generic, TypeVar

from puna.engine.cache import Cache
from puna.engine.hold import Hold, window_pages_for
from puna.engine.prefixes import TOKEN_BYTES, Text, common_length, text_of
from puna.errors import OutOfMemoryError
from puna.kernels.step import PAGE_TOKENS, Span

MAX_SEQUENCES = 64
LEAST_REUSE = 16
"""Fewer tokens are computed sooner than their page is copied."""
REPLY_MARGIN = 8
"""Chat templates may change this many tokens at the end of a prompt, once the reply follows."""
_LOOKAHEAD = 16
"""Waiting jobs whose common prefixes a starting job provides for."""
_MOST_REPEATED = 12
"""Recurrent layers repeat the good tokens of a draft that was wrong in part. So many end the drafting."""


@dataclass(eq=False)
class Job:
    """One sequence, as the scheduler sees it."""

    tokens: list[int]
    """The prompt, then what has been generated."""
    max_length: int
    shares_prefix: bool
    draft: list[int] = field(default_factory=list)
    """Guesses at what follows. Steps take as many as there is room for."""
    reused: int = 0
    """Tokens of the prompt that were found in the cache."""
    hold: Hold | None = None
    text: Text | None = None
    """The prompt but for its last token, which must run for its logits."""
    stops: list[int] = field(default_factory=list)
    """Positions at which to leave a checkpoint, the nearest last."""
    restarted: bool = False

    @property
    def cached(self) -> int:
        return self.hold.length if self.hold else 0

    def opening(self) -> Text:
        if self.text is None:
            self.text = text_of(self.tokens[:-1]) if self.shares_prefix else b""
        return self.text


J = TypeVar("J", bound=Job)


class NoRoomError(Exception):
    """`job` does not fit in the cache even alone."""

    def __init__(self, job: Job, cause: OutOfMemoryError) -> None:
        self.job, self.cause = job, cause


class Scheduler(Generic[J]):
    """First come, first served. When pages run out, the latest jobs wait, and compute their past again."""

    def __init__(self, cache: Cache, step_tokens: int, max_sequences: int = MAX_SEQUENCES) -> None:
        self._cache, self._step_tokens, self._max_sequences = cache, step_tokens, max_sequences
        self.waiting: OrderedDict[J, None] = OrderedDict()
        self.running: list[J] = []
        self.preemptions = 0
        self._full = False  # the cache cannot grow, so nobody is admitted until a job leaves

    def add(self, job: J) -> None:
        self.waiting[job] = None

    def plan(self) -> dict[J, Span]:
        """The next step, in the order of admission. A span that is not advanced is planned again."""
        plan: dict[J, Span] = {}
        budget, index = self._step_tokens, 0
        while budget and (index < len(self.running) or self._admit()):
            job, kept = self.running[index], len(self._cache.prefixes)
            try:
                span = self._span(job, budget, len(self.running) - index - 1)
            except OutOfMemoryError as error:
                if kept > len(self._cache.prefixes):
                    continue  # what it shared with a prefix, it no longer has to copy
                if len(self.running) == 1:
                    raise NoRoomError(job, error) from error
                self._preempt(self.running[-1])
                continue
            if span:
                plan[job] = span
                budget -= len(span.tokens)
            index += 1
        return plan

    def advance(self, job: J, span: Span) -> None:
        """Count a span that has been queued as cached."""
        if job.hold:
            job.hold.advance(span)
            if job.stops and job.stops[-1] == job.hold.length:
                self._cache.prefixes.keep(job.opening()[: job.stops.pop() * TOKEN_BYTES], job.hold)

    def rewind(self, job: J, length: int) -> None:
        """Only the first `length` positions were right."""
        if job.hold:
            job.hold.rewind(length)

    def restart(self) -> None:
        """After a step that was cut short, each running job computes its past again."""
        for job in self.running[::-1]:
            self._put_back(job)
        self._full = False

    def remove(self, job: J) -> None:
        if job in self.waiting:
            del self.waiting[job]
        else:
            self._release(job)
        self._full = False

    def _span(self, job: J, budget: int, followers: int) -> Span | None:
        if (hold := job.hold or self._start(job)) is None:
            return None
        known, recurrent = len(job.tokens), self._cache.recurrent.layers
        if hold.spoiled:
            hold.rewind(hold.length)
        start = hold.length
        end = min(start + budget, job.stops[-1] if job.stops else known)
        if job.draft and end >= known and not (recurrent and known - start > _MOST_REPEATED):
            guessed = min(known + len(job.draft), start + budget - followers, job.max_length)
            if guessed > max(start, known):
                tokens = job.tokens[start:] + job.draft[max(0, start - known) : guessed - known]
                with suppress(OutOfMemoryError):
                    return hold.span(tokens, min(len(tokens), guessed - known + 1), min(start, known))
        if end <= start:
            return None
        if end < known:
            hold.cover(known)
        elif recurrent and job.shares_prefix and end - start == 1:
            with suppress(OutOfMemoryError):  # it may be running past a stop, whose state is worth keeping
                return hold.span(job.tokens[start:], 1, start)
        return hold.span(job.tokens[start:end], int(end == known))

    def _start(self, job: J) -> Hold | None:
        """From the longest prefix in the cache. None while another job is computing a longer one."""
        cache, text = self._cache, job.opening()
        others = {other: other.hold for other in self.running if other.hold and other.shares_prefix}
        source, common = None, 0
        if len(text) >= LEAST_REUSE * TOKEN_BYTES:
            running = ((other.opening(), hold) for other, hold in others.items())
            source, common = cache.prefixes.find(text, running, LEAST_REUSE)
        start = source.reach(min(common, len(job.tokens) - 1)) if source else 0
        computing = (other for other in others if other.cached < len(other.opening()) // TOKEN_BYTES)
        if any(other.cached < fork for other in computing for fork in _forks(text, start, [other.opening()])):
            return None
        hold = job.hold = source.fork(start) if source else cache.hold()
        job.reused = job.reused if job.restarted else start
        if text and (cache.window or cache.recurrent.layers):
            job.stops = self._stops(job, start)
        if cache.window:  # growing once is quicker than growing step by step
            count = window_pages_for([len(job.tokens) - start], cache.window, self._step_tokens)
            with suppress(OutOfMemoryError):
                cache.make_room(cache.windowed, count)
        return hold

    def _stops(self, job: J, start: int) -> list[int]:
        """Windows and states cannot go back far, so they stop where other texts will want to go on."""
        others = chain(self.running, islice(self.waiting, _LOOKAHEAD))
        texts = chain(self._cache.prefixes.texts(), (other.opening() for other in others if other is not job))
        reply = len(job.tokens) - REPLY_MARGIN
        stops = [start]
        for fork in sorted(_forks(job.opening(), start, texts)):
            if stops[-1] + PAGE_TOKENS <= fork < reply:
                stops.append(fork)
        if reply >= max(start + 1, LEAST_REUSE):
            stops.append(reply)
        return stops[:0:-1]

    def _admit(self) -> bool:
        if admitted := bool(self.waiting) and not self._full and len(self.running) < self._max_sequences:
            self.running.append(self.waiting.popitem(last=False)[0])
        return admitted

    def _preempt(self, job: J) -> None:
        self.preemptions += bool(job.cached)
        self._put_back(job)
        self._full = True

    def _put_back(self, job: J) -> None:
        job.restarted |= bool(job.cached)
        self._release(job)
        self.add(job)
        self.waiting.move_to_end(job, last=False)

    def _release(self, job: J) -> None:
        """The last token is left out of what is kept: the cache may have a wrong guess in its place."""
        self.running.remove(job)
        if job.hold:
            if job.shares_prefix and job.cached >= LEAST_REUSE:
                self._cache.prefixes.keep(text_of(job.tokens[:-1]), job.hold)
            job.hold.release()
        job.hold, job.text, job.stops = None, None, []


def _forks(text: Text, start: int, others: Iterable[Text]) -> set[int]:
    """Where `others` part from `text`, if that is well after `start`."""
    probe = text[: (size := (start + LEAST_REUSE) * TOKEN_BYTES)]
    return {common_length(text, other) for other in others if len(text) >= size and other.startswith(probe)}
