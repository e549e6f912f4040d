"""Runs steps through a decoder. It owns the activations, the cache and the records that refer to them."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from time import perf_counter

from puna.engine.cache import Cache
from puna.engine.scheduler import MAX_SEQUENCES
from puna.errors import PunaError
from puna.kernels.backend import Backend, Record
from puna.kernels.draws import Sampled
from puna.kernels.operands import Rows
from puna.kernels.step import Span, StepShape
from puna.models.decoder import Decoder
from puna.models.loader import require_memory

MAX_RECORDS = 64
_CLOSED = "the model has been closed"


class Runner:
    def __init__(self, decoder: Decoder, backend: Backend) -> None:
        self.architecture = decoder.architecture
        self._decoder: Decoder | None = decoder
        self.backend = backend
        self.cache = Cache(self.architecture.caches, backend, self._before_growing)
        self.setup_seconds = 0.0
        """Spent on recording, which includes compiling kernels."""
        self._bucket = lru_cache(256)(backend.bucket)
        self._capacity = StepShape(tokens=0, sequences=0, logits=0, pages=0, generating=False)
        self._buffers: list[Rows] = []
        self._records: dict[StepShape, tuple[Record, Rows]] = {}  # the least recently used first

    def forward(self, step: Sequence[Span], feed: Sampled | None = None) -> Rows:
        """Queue `step`. Its logits will be the first of the rows returned, until the next step."""
        self.check_tokens(step[0].tokens if len(step) == 1 else [t for span in step for t in span.tokens])
        record, logits = self._record_for(self._bucket(StepShape.of(step)))
        record.replay(step, feed)
        return logits

    def check_tokens(self, tokens: Sequence[int]) -> None:
        vocabulary = self.architecture.vocabulary
        if min(tokens) < 0 or max(tokens) >= vocabulary:
            token = next(token for token in tokens if not 0 <= token < vocabulary)
            raise PunaError(f"token id {token} is outside the model's vocabulary of {vocabulary}")

    def prepare(self, steps: Iterable[Sequence[Span]]) -> None:
        """Record now whatever these steps will need."""
        rooms = dict.fromkeys(self._bucket(StepShape.of(step)) for step in steps)
        for room in rooms:
            self._fit_buffers(room)
        for room in rooms:
            self._record_for(room)

    def close(self) -> None:
        if self._decoder is not None:
            self._drop_records()
            self._decoder, self.cache.memories, self._buffers = None, [], []
            self.backend.close()

    @property
    def decoder(self) -> Decoder:
        if self._decoder is None:
            raise PunaError(_CLOSED)
        return self._decoder

    def _record_for(self, room: StepShape) -> tuple[Record, Rows]:
        entry = self._records.pop(room) if room in self._records else self._record(room)
        self._records[room] = entry
        return entry

    def _record(self, room: StepShape) -> tuple[Record, Rows]:
        shapes = self.decoder.activation_shapes(room)
        self.backend.synchronize()  # a record must outlive its last replay
        started = perf_counter()
        self._fit_buffers(room)
        if len(self._records) >= MAX_RECORDS:
            del self._records[next(iter(self._records))]
        rows = [b.first(count) for b, (count, _) in zip(self._buffers, shapes, strict=True)]
        recorder = self.backend.recorder(room)
        self.decoder.record(recorder, room, rows, self.cache.memories)
        record = recorder.finish()
        self.setup_seconds += perf_counter() - started
        return record, rows[-1]

    def _fit_buffers(self, room: StepShape) -> None:
        had = self._capacity
        if room.tokens <= had.tokens and room.logits <= had.logits:
            return
        self._drop_records()
        self._buffers, self._capacity = [], had._replace(tokens=0, logits=0)
        capacity = had._replace(tokens=max(room.tokens, had.tokens), logits=max(room.logits, had.logits, 1))
        shapes = self.decoder.activation_shapes(capacity)
        byte_count = sum(4 * count * width for count, width in shapes)
        require_memory(self.backend, byte_count, f"a step of {room.tokens} tokens", "lower -ub")
        self._buffers, self._capacity = [self.backend.rows(*shape) for shape in shapes], capacity
        self.cache.headroom = 4 * self.architecture.vocabulary * max(0, MAX_SEQUENCES - capacity.logits)

    def _before_growing(self) -> None:
        if self._decoder is None:
            raise PunaError(_CLOSED)
        self._drop_records()

    def _drop_records(self) -> None:
        self.backend.synchronize()
        self._records.clear()
