"""A small model that guesses a large one's tokens, by drawing with the same settings and random numbers."""

from dataclasses import dataclass, replace

from puna.engine.request import UNUSED_DRAW, Request, agreeing
from puna.engine.runner import Runner
from puna.engine.scheduler import Job, NoRoomError, Scheduler
from puna.errors import OutOfMemoryError
from puna.kernels.draws import Draw
from puna.models.source import ModelSource

_MOST_UNSHARED = 256
"""Vocabularies of one family differ in their padding and their last special tokens."""
_FIRST_CHANCE = 0.75
_FADING, _FADING_WHILE_IDLE = 0.9, 0.98
_STEP_OVERHEAD = 0.03


def check_vocabularies(target: ModelSource, draft: ModelSource) -> None:
    ours, theirs = (source.texts("tokenizer.ggml.tokens") for source in (target, draft))
    differing = [token for token, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]]
    problem = None
    if abs(len(ours) - len(theirs)) > 2 * _MOST_UNSHARED:
        problem = f"it has {len(theirs):,} tokens, and the model has {len(ours):,}"
    elif len(differing) > min(_MOST_UNSHARED, len(ours) // 100):
        token = differing[0]
        problem = f"its token {token} is {theirs[token]!r}, and the model's is {ours[token]!r}"
    if problem:
        raise draft.error(f"a draft model needs the model's vocabulary, but {problem}")


@dataclass(eq=False, kw_only=True)
class _Shadow(Job):
    """A request's sequence in the draft model's cache, with a fading count of its right and wrong guesses."""

    guessed: list[int]
    hits: float = 0.0
    tries: float = 0.0


class DraftModel:
    def __init__(self, runner: Runner, step_tokens: int, relative_size: float, vocabulary: int) -> None:
        """`relative_size` and `vocabulary` speak of the model whose tokens are guessed."""
        self.runner, self._vocabulary = runner, vocabulary
        self.cost = relative_size + _STEP_OVERHEAD
        self._scheduler: Scheduler[_Shadow] = Scheduler(runner.cache, step_tokens)
        self._shadows: dict[Request, _Shadow] = {}

    def chance(self, request: Request) -> float:
        """That a guess is right. Bad luck is forgotten in time, so guessing is tried again."""
        if (shadow := self._shadows.get(request)) is None:
            return _FIRST_CHANCE
        self._score(request, shadow)
        memory = _FADING_WHILE_IDLE ** (len(request.tokens) - len(shadow.tokens))
        return (memory * shadow.hits + 2 * _FIRST_CHANCE) / (memory * shadow.tries + 2)

    def guess(self, counts: dict[Request, int]) -> None:
        """Give each request a draft of up to so many tokens. One that finds no memory does without."""
        unfinished = {self._follow(request): request for request in counts}
        try:
            while unfinished and (plan := self._scheduler.plan()):
                logits = self.runner.forward(list(plan.values()))
                draws: list[Draw] = []
                rows: dict[_Shadow, int] = {}
                for shadow, span in plan.items():
                    self._scheduler.advance(shadow, span)
                    draws += [UNUSED_DRAW] * span.logits
                    if shadow in unfinished and shadow.cached == len(shadow.tokens) + len(shadow.draft):
                        request, rows[shadow] = unfinished[shadow], len(draws) - 1
                        draws[-1] = replace(
                            request.sampler.draw(request.tokens, shadow.draft), alternatives=None
                        )
                tokens = self.runner.backend.sample(logits, draws).tokens() if rows else []
                for shadow, row in rows.items():
                    request, token = unfinished.pop(shadow), tokens[row]
                    if token is not None and token < self._vocabulary:
                        request.draft = request.possible([*shadow.draft, token])
                    shadow.guessed = request.draft[:]
                    if len(shadow.draft) < len(request.draft) < counts[request]:
                        shadow.draft, unfinished[shadow] = request.draft[:], request
        except BaseException as error:
            for request in list(self._shadows):
                self.forget(request)
            if not isinstance(error, NoRoomError | OutOfMemoryError):
                raise
            self.cost *= 2

    def forget(self, request: Request) -> None:
        if shadow := self._shadows.pop(request, None):
            self._scheduler.remove(shadow)

    def _follow(self, request: Request) -> _Shadow:
        """Keep the guesses that came true, and add what else has been written."""
        if (shadow := self._shadows.get(request)) is None:
            shadow = self._shadows[request] = _Shadow(
                [], request.max_length, request.shares_prefix, guessed=[]
            )
            self._scheduler.add(shadow)
        known, size = len(shadow.tokens), self.runner.architecture.vocabulary
        memory = _FADING_WHILE_IDLE ** (len(request.tokens) - known)
        shadow.hits, shadow.tries = shadow.hits * memory, shadow.tries * memory
        right = known + agreeing(shadow.draft, request.tokens[known:-1])
        shadow.tokens += [token if token < size else 0 for token in request.tokens[known:]]
        shadow.draft = []
        self._scheduler.rewind(shadow, right)
        return shadow

    def _score(self, request: Request, shadow: _Shadow) -> None:
        if shadow.guessed and (written := request.tokens[len(shadow.tokens) :]):
            hits = agreeing(shadow.guessed, written)
            shadow.hits = shadow.hits * _FADING + hits
            shadow.tries = shadow.tries * _FADING + min(hits + 1, len(shadow.guessed), len(written))
            shadow.guessed = []
