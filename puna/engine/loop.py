"""The one loop that every request goes through: schedule, run, sample, turn tokens into text."""

from collections import deque
from collections.abc import Iterable
from time import perf_counter
from typing import NamedTuple

from puna.engine.request import UNUSED_DRAW, Finish, Request, agreeing
from puna.engine.runner import Runner
from puna.engine.scheduler import NoRoomError, Scheduler
from puna.engine.speculation import Speculator
from puna.errors import PunaError
from puna.kernels.draws import Draw, Sampled
from puna.kernels.operands import Rows
from puna.kernels.step import Span


class Occupancy(NamedTuple):
    running: int
    waiting: int
    held_pages: int
    pages: int


class _Queued(NamedTuple):
    """A step that the device has been given."""

    plan: dict[Request, Span]
    logits: Rows


class Engine:
    """One thread steps. Any thread, or a finalizer in the middle of a step, may submit and cancel."""

    def __init__(
        self, runner: Runner, step_tokens: int, max_sequences: int, speculator: Speculator | None
    ) -> None:
        self._runner = runner
        self._speculator = speculator
        self._scheduler: Scheduler[Request] = Scheduler(runner.cache, step_tokens, max_sequences)
        self._ahead: _Queued | None = None
        self._arrived: deque[Request] = deque()
        self._cancelled: deque[Request] = deque()
        self._news: dict[Request, None] = {}

    def submit(self, request: Request) -> None:
        try:
            self._runner.check_tokens(request.tokens)
        except PunaError:
            request.finish = "cancelled"  # so that closing it later leaves the engine nothing to do
            raise
        if len(request.tokens) >= request.max_length:
            request.finish = "length"
        self._arrived.append(request)

    def cancel(self, request: Request) -> None:
        """Its pages go back at the next step."""
        if request.finish is None:
            request.finish = "cancelled"
            self._cancelled.append(request)

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._arrived or self._cancelled)

    @property
    def occupancy(self) -> Occupancy:
        running, waiting, cache = self._scheduler.running, self._scheduler.waiting, self._runner.cache
        return Occupancy(len(running), len(waiting) + len(self._arrived), cache.held, cache.full.size)

    def step(self) -> Iterable[Request]:
        """Those that have new text, or have finished."""
        queued, self._ahead = self._ahead, None
        try:
            self._take_in()
            if queued is None or all(request.finish for request in queued.plan):
                queued = self._queue(self._plan())
            if queued:
                self._complete(queued)
        except BaseException:  # such as Ctrl-C; a step half done is trusted for no one
            self._ahead = None
            self._scheduler.restart()
            self._arrived += [r for r in queued.plan if not (r.scheduled or r.finish)] if queued else []
            raise
        news, self._news = self._news, {}
        return news

    def _take_in(self) -> None:
        while self._arrived:
            if (request := self._arrived.popleft()).finish:
                self._news[request] = None
            else:
                self._scheduler.add(request)
                request.scheduled = True
        while self._cancelled:
            self._finish(self._cancelled.popleft(), "cancelled")

    def _plan(self) -> dict[Request, Span]:
        running = self._scheduler.running[:] if self._speculator else []
        try:
            if self._speculator and _all_generating(running):
                self._speculator.guess(running)
            return self._scheduler.plan()
        except NoRoomError as refusal:
            assert isinstance(refusal.job, Request)
            self._finish(refusal.job, "cancelled", refusal.cause)
            return {}
        finally:
            for request in running:
                request.draft = []

    def _queue(self, plan: dict[Request, Span], feed: Sampled | None = None) -> _Queued | None:
        for request in plan:
            request.started = request.started or self._clock()
        try:
            return _Queued(plan, self._runner.forward(list(plan.values()), feed)) if plan else None
        except PunaError as error:
            for request in plan:
                self._finish(request, "cancelled", error)
            return None

    def _complete(self, queued: _Queued) -> None:
        """Sample from a step, and hand out its tokens."""
        draws: list[Draw] = []
        rows: dict[Request, int] = {}
        for request, span in queued.plan.items():
            if request.finish is None:
                self._scheduler.advance(request, span)
            if span.logits and request.finish is None:
                rows[request] = len(draws)
                draws.append(request.sampler.draw(request.tokens))
                for count in range(1, span.logits):
                    draws.append(request.sampler.draw(request.tokens, span.tokens[1 - span.logits :][:count]))
            else:
                draws += [UNUSED_DRAW] * span.logits
        if not rows:
            return
        sampled = self._runner.backend.sample(queued.logits, draws)
        if sampled.queued and not self._needs_tokens(queued):
            self._ahead = self._run_ahead(rows, sampled)
        tokens, now = sampled.tokens(), self._clock()
        for request, first in rows.items():
            request.first_token_time = request.first_token_time or now
            request.last_token_time = now
            right = 0
            if drafted := (span := queued.plan[request]).logits - 1:
                right = agreeing(span.tokens[-drafted:], tokens[first : first + drafted])
                self._scheduler.rewind(request, len(request.tokens) + right)
                request.drafted += drafted
            for row in range(first, first + right + 1):
                if request.finish is None:
                    request.accepted += row < first + right
                    self._accept(request, tokens[row], sampled, row)

    def _needs_tokens(self, queued: _Queued) -> bool:
        """After guesses, or before them, the next step depends on which tokens are drawn."""
        if self._speculator is None:
            return False
        guessed, running = any(span.logits > 1 for span in queued.plan.values()), self._scheduler.running
        return guessed or (_all_generating(running) and self._speculator.is_tempted(running))

    def _run_ahead(self, rows: dict[Request, int], sampled: Sampled) -> _Queued | None:
        """Queue the next step, so that the device goes on while the host waits for these tokens."""
        blanks = []
        try:
            for request in rows:
                if request.room:
                    request.tokens.append(0)
                    blanks.append(request)
                else:
                    self._release(request)
            plan = self._scheduler.plan()
        except NoRoomError:
            return None
        finally:
            for request in blanks:
                request.tokens.pop()
        fed = {request: plan[request] for request in blanks if request in plan}
        return self._queue(fed | plan, sampled.only([rows[request] for request in fed]) if fed else None)

    def _accept(self, request: Request, token: int | None, sampled: Sampled, row: int) -> None:
        guide = request.sampler.guide
        if token is None or (guide and not guide.advance(token)):
            problem = f"the logits at position {len(request.tokens) - 1} are NaN, infinite or all banned"
            fault = guide and guide.fault()
            self._finish(
                request, "cancelled", PunaError(fault or f"{problem}; check the weights and the logit bias")
            )
            return
        request.tokens.append(token)
        ended = token in request.end_tokens or (guide is not None and guide.complete)
        full = len(request.tokens) >= request.max_length
        odds = None if request.sampler.alternatives is None else sampled.odds(row)
        if request.answer.add(token, odds, ended or full):
            self._news[request] = None
        if (stopped := request.answer.stream.stopped) or ended or full:
            self._finish(request, "stop" if stopped else "end" if ended else "length")

    def _finish(self, request: Request, reason: Finish, error: PunaError | None = None) -> None:
        if request.finish is None:
            request.error, request.finish = error, reason
        self._news[request] = None
        self._release(request)

    def _release(self, request: Request) -> None:
        if request.scheduled:
            request.scheduled = False
            self._scheduler.remove(request)
            if self._speculator:
                self._speculator.forget(request)

    def _clock(self) -> float:
        """Seconds, standing still while kernels are compiled and recorded."""
        drafter = self._speculator and self._speculator.model
        return perf_counter() - self._runner.setup_seconds - (drafter.runner.setup_seconds if drafter else 0)


def _all_generating(requests: list[Request]) -> bool:
    return all(request.first_token_time for request in requests)
