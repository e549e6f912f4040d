"""Short ways to drive a backend through its protocol."""

import numpy as np

from puna.kernels.step import PAGE_TOKENS, Span, StepShape


def prompt(tokens, logits=1):
    """A step of one new sequence."""
    return [Span(list(tokens), 0, range(-(-len(tokens) // PAGE_TOKENS)), logits)]


def room_for(backend, step):
    return backend.bucket(StepShape.of(step))


def upload(backend, values, count=None):
    rows = backend.rows(count or len(values), values.shape[1])
    fill(backend, rows, values)
    return rows


def fill(backend, rows, values):
    """The rows past `values` are a step's padding, which must never matter."""
    padding = np.full((rows.count - len(values), rows.width), np.nan)
    backend.write(rows, np.vstack([values, padding]).astype(np.float32))


def record(backend, room, operation, *arguments):
    recorder = backend.recorder(room)
    getattr(recorder, operation)(*arguments)
    return recorder.finish()


def same_bits(a, b):
    return np.array_equal(a.view(np.uint32), b.view(np.uint32))


def vector(backend, values):
    """One row, or None."""
    return None if values is None else upload(backend, np.reshape(values, (1, -1)))


class Stage:
    """The buffers of one record. With `logits`, its operations follow a `select` of that many rows."""

    def __init__(self, backend, tokens, logits=None):
        self.backend, self.step = backend, prompt([0] * tokens, logits or 1)
        self.room = room_for(backend, self.step)
        self.ops = backend.recorder(self.room)
        self.live, self.count = tokens, self.room.tokens
        if logits:
            self.ops.select(backend.rows(self.room.logits, 16), self.upload(np.zeros((tokens, 16))))
            self.live, self.count = logits, self.room.logits

    def upload(self, values):
        return upload(self.backend, values, self.count)

    def empty(self, width):
        return self.backend.rows(self.count, width)

    def run(self, out):
        self.record = self.ops.finish()
        return self.replay(out)

    def replay(self, out):
        self.record.replay(self.step)
        return self.backend.read(out.first(self.live))
