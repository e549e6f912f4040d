"""An answer that is being written."""

from collections.abc import Iterator
from typing import NamedTuple

from puna.engine.answer import Piece, TokenLogprob
from puna.engine.loop import Engine
from puna.engine.request import Finish, Request
from puna.errors import PunaError


class Timing(NamedTuple):
    """Compiling kernels is left out."""

    prompt_tokens: int
    prompt_seconds: float
    """Up to the first token of the answer."""
    generated_tokens: int
    """After the first."""
    generation_seconds: float
    cached_tokens: int = 0
    """Those of the prompt that were found in the cache, and not computed."""
    drafted: int = 0
    accepted: int = 0


class Generation(Iterator[str]):
    """Yields text as it becomes certain. Reading one advances all the model's open generations."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine = engine
        self._request = request
        self._prompt_length = len(request.tokens)

    def __next__(self) -> str:
        request, unread = self._request, self._request.answer.unread
        try:
            while not unread and request.finish is None:
                self._engine.step()
        except BaseException:
            self.close()
            raise
        if unread:
            return unread.popleft().text
        raise request.error or StopIteration

    def take(self) -> Piece:
        """All that has not been read yet, without advancing anything."""
        unread = self._request.answer.unread
        if len(unread) == 1:
            return unread.popleft()
        pieces = [unread.popleft() for _ in range(len(unread))]
        return Piece("".join(p.text for p in pieces), [record for p in pieces for record in p.logprobs])

    def close(self) -> None:
        """Stop generating. Dropping the last reference does the same."""
        self._engine.cancel(self._request)

    __del__ = close

    @property
    def tokens(self) -> list[int]:
        """Those generated so far, the end token or the stop string's included."""
        return self._request.tokens[self._prompt_length :]

    @property
    def finish_reason(self) -> Finish | None:
        """An end token, a stop string, the limit on length or `close`. None while it goes on."""
        return self._request.finish

    @property
    def error(self) -> PunaError | None:
        """Why it was cancelled, if not by `close`. Iterating raises it."""
        return self._request.error

    @property
    def logprobs(self) -> list[TokenLogprob]:
        """If they were asked for: one for each token that starts within the text so far."""
        return self._request.answer.logprobs

    @property
    def seed(self) -> int:
        return self._request.sampler.seed

    @property
    def timing(self) -> Timing:
        started, first, last = (r := self._request).started, r.first_token_time, r.last_token_time
        if started is None or first is None or last is None:
            return Timing(0, 0.0, 0, 0.0)
        prompt, generated = self._prompt_length, max(len(r.tokens) - self._prompt_length - 1, 0)
        return Timing(prompt, first - started, generated, last - first, r.reused, r.drafted, r.accepted)
