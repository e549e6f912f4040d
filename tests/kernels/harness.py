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
