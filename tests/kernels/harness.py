"""Short ways to drive a backend through its protocol."""

import numpy as np

from puna.kernels.step import PAGE_TOKENS, Span, StepShape


def prompt(tokens, logits=1):
    """A step of one new sequence."""
    return [Span(list(tokens), 0, range(-(-len(tokens) // PAGE_TOKENS)), logits)]


def room_for(backend, step):
    return backend.bucket(StepShape.of(step))


def upload(backend, values, count=None):
    """Rows that start with `values`. The rest, up to `count`, stay poisoned."""
    rows = backend.rows(count or len(values), values.shape[1])
    backend.write(rows.first(len(values)), np.ascontiguousarray(values, np.float32))
    return rows


def record(backend, room, operation, *arguments):
    recorder = backend.recorder(room)
    getattr(recorder, operation)(*arguments)
    return recorder.finish()


def same_bits(a, b):
    return np.array_equal(a.view(np.uint32), b.view(np.uint32))
