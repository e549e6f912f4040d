"""One answer in the making, as the engine sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from puna.engine.answer import Answer
from puna.engine.sampling import Sampler
from puna.engine.scheduler import Job
from puna.errors import PunaError
from puna.kernels.draws import Draw

Finish = Literal["end", "stop", "length", "cancelled"]

UNUSED_DRAW = Draw(0, 0.0, 0, 1.0, 0.0)
"""For a row of logits that nobody is waiting for."""


@dataclass(eq=False, kw_only=True)
class Request(Job):
    sampler: Sampler
    answer: Answer
    end_tokens: frozenset[int]
    finish: Finish | None = None
    error: PunaError | None = None
    scheduled: bool = False
    """The scheduler has it."""
    started: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    drafted: int = 0
    accepted: int = 0

    @property
    def room(self) -> int:
        """For tokens after the next."""
        return self.max_length - len(self.tokens) - 1

    def possible(self, guesses: list[int]) -> list[int]:
        """As many of the first `guesses` as could be written without ending the answer."""
        guesses = list(takewhile(lambda token: token not in self.end_tokens, guesses))
        return guesses[: self.sampler.guide.possible(guesses)] if self.sampler.guide else guesses


def agreeing(guesses: Sequence[int], tokens: Sequence[int | None]) -> int:
    """How many of the first guesses came true."""
    count = min(len(guesses), len(tokens))
    return next((index for index in range(count) if guesses[index] != tokens[index]), count)
