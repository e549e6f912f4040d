"""The one loop that every request goes through: schedule, run, sample, turn tokens into text."""

from collections import deque
from dataclasses import dataclass, field
from time import perf_counter
from typing import Literal

from puna.engine.runner import Runner
from puna.engine.sampling import Sampler
from puna.engine.scheduler import Job, NoRoomError, Scheduler
from puna.engine.text_stream import TextStream
from puna.errors import PunaError
from puna.kernels.operands import Rows
from puna.kernels.step import Span
from puna.models.tokenizer import Tokenizer

Finish = Literal["end", "stop", "length", "cancelled"]


@dataclass(eq=False, kw_only=True)
class Request(Job):
    sampler: Sampler
    stream: TextStream
    special: bool = False
    """Show control tokens in the text."""
    pieces: deque[str] = field(default_factory=deque)
    """Text that has not been read yet."""
    finish: Finish | None = None
    error: PunaError | None = None
    started: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None


class Engine:
    def __init__(self, runner: Runner, tokenizer: Tokenizer, step_tokens: int) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._scheduler: Scheduler[Request] = Scheduler(runner.pages, step_tokens)
        self._ahead: tuple[dict[Request, Span], Rows] | None = None
        self._cancelled: list[Request] = []

    def submit(self, request: Request) -> None:
        self._runner.check_tokens(request.tokens)
        if len(request.tokens) < request.max_length:
            self._scheduler.waiting.append(request)
        else:
            request.finish = "length"

    def cancel(self, request: Request) -> None:
        """Its pages go back at the next step, so that a finalizer may call this in the middle of one."""
        if request.finish is None:
            request.finish = "cancelled"
            self._cancelled.append(request)

    def step(self) -> None:
        while self._cancelled:
            self._scheduler.remove(self._cancelled.pop())
        ahead, self._ahead = self._ahead, None
        if ahead and any(request.finish is None for request in ahead[0]):
            self._complete(*ahead)
            return
        try:
            plan = self._scheduler.plan()
        except NoRoomError as refusal:
            assert isinstance(refusal.job, Request)
            self._fail(refusal.job, refusal.cause)
            return
        if plan:
            for request in plan:
                request.started = request.started or self._clock()
            self._complete(plan, self._runner.forward(list(plan.values())))

    def _complete(self, plan: dict[Request, Span], logits: Rows) -> None:
        """Sample from a step that has been queued, and hand out its tokens."""
        drawing = [request for request, span in plan.items() if span.logits]
        tokens: dict[Request, int | None] = {}
        ahead = None
        if drawing:
            sampled = self._runner.backend.sample(logits, [r.sampler.draw(len(r.tokens)) for r in drawing])
            if not sampled.ready() and (following := self._scheduler.plan_ahead(drawing)):
                # The device goes on while the host waits for the tokens and deals with them.
                ahead = following, self._runner.forward(list(following.values()), feed=sampled)
            tokens = dict(zip(drawing, sampled.tokens(), strict=True))
        for request, span in plan.items():
            if request.finish is None:
                self._scheduler.advance(request, span)
                if span.logits:
                    self._accept(request, tokens[request])
        self._ahead = ahead

    def _accept(self, request: Request, token: int | None) -> None:
        if token is None:
            problem = f"the logits at position {len(request.tokens) - 1} are NaN or infinite"
            self._fail(request, PunaError(f"{problem}; the model's weights may be damaged"))
            return
        request.tokens.append(token)
        request.last_token_time = self._clock()
        request.first_token_time = request.first_token_time or request.last_token_time
        ended, full = token in self._tokenizer.end_tokens, len(request.tokens) >= request.max_length
        if text := request.stream.add(self._tokenizer.piece(token, request.special), last=ended or full):
            request.pieces.append(text)
        if request.stream.stopped or ended or full:
            request.finish = "stop" if request.stream.stopped else "end" if ended else "length"
            self._scheduler.remove(request)

    def _fail(self, request: Request, error: PunaError) -> None:
        request.finish, request.error = "cancelled", error
        self._scheduler.remove(request)

    def _clock(self) -> float:
        """Seconds, standing still while kernels are compiled and recorded."""
        return perf_counter() - self._runner.setup_seconds
