"""The thread that steps the model, and wakes the coroutines that wait for it."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import monotonic

from puna.engine.generation import Generation
from puna.engine.model import Model
from puna.server.replies import Reply

SECONDS_PER_EVENT = 0.0008
"""Sending costs Python, which the steps need too. With many streams, each event carries more text."""
COUNT_SECONDS = 0.1


class Stepper:
    """To be made in the event loop."""

    def __init__(self, model: Model, on_failure: Callable[[BaseException], None]) -> None:
        self._model, self._on_failure = model, on_failure
        self._loop = asyncio.get_running_loop()
        self._watchers: dict[Generation, tuple[asyncio.Event, bool]] = {}
        self.occupancy = model.occupancy
        """For other threads, which must not walk the cache while it changes."""
        self._work = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="steps")
        self._thread.start()

    def wake(self) -> None:
        """After any thread has started or closed a generation."""
        self._work.set()

    @contextmanager
    def watching(self, reply: Reply) -> Iterator[asyncio.Event]:
        """The event is set when a choice finishes or a streamed one grows. The block's end closes all."""
        news = asyncio.Event()
        generations = [choice.generation for choice in reply.choices]
        self._watchers |= dict.fromkeys(generations, (news, reply.request.stream))
        news.set()  # for what has happened already
        try:
            yield news
        finally:
            for generation in generations:
                del self._watchers[generation]
            reply.close()
            self.wake()

    def cancel_all(self) -> None:
        for generation in self._watchers:
            generation.close()
        self._tell(self._watchers)

    def close(self) -> None:
        self._closed = True
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        model, untold, due, counted = self._model, set[Generation](), 0.0, 0.0
        try:
            while not self._closed:
                if not model.busy:
                    self._work.wait()
                    self._work.clear()
                    continue
                untold.update(model.step())
                if (now := monotonic()) > counted + COUNT_SECONDS or not model.busy:
                    self.occupancy, counted = model.occupancy, now
                if untold and now >= due:
                    told, due = untold, now + SECONDS_PER_EVENT * len(untold)
                else:
                    told = {generation for generation in untold if generation.finish_reason}
                if told:
                    untold = untold - told
                    self._loop.call_soon_threadsafe(self._tell, told)
        except BaseException as error:
            self._loop.call_soon_threadsafe(self._on_failure, error)

    def _tell(self, generations: Iterable[Generation]) -> None:
        for generation in generations:
            news, streamed = self._watchers.get(generation, (None, False))
            if news and (streamed or generation.finish_reason):
                news.set()
