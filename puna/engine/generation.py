"""An answer that is being written."""

from collections.abc import Iterator
from typing import NamedTuple

from puna.engine.loop import Engine, Finish, Request


class Timing(NamedTuple):
    """Compiling kernels is left out."""

    prompt_tokens: int
    prompt_seconds: float
    """Up to the first token of the answer."""
    generated_tokens: int
    """After the first."""
    generation_seconds: float


class Generation(Iterator[str]):
    """Yields text as it becomes certain. Reading one advances all the model's open generations."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine = engine
        self._request = request
        self._prompt_length = len(request.tokens)

    def __next__(self) -> str:
        request = self._request
        try:
            while not request.pieces and request.finish is None:
                self._engine.step()
        except BaseException:
            self.close()
            raise
        if request.pieces:
            return request.pieces.popleft()
        raise request.error or StopIteration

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
    def seed(self) -> int:
        return self._request.sampler.seed

    @property
    def timing(self) -> Timing:
        started, first, last = (r := self._request).started, r.first_token_time, r.last_token_time
        if started is None or first is None or last is None:
            return Timing(0, 0.0, 0, 0.0)
        return Timing(self._prompt_length, first - started, len(self.tokens) - 1, last - first)
