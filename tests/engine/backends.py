"""Thin wrappers that make a real backend behave in ways that are otherwise hard to bring about."""

from dataclasses import replace


class Watched:
    """Notes each replay. Its samples claim to be `ready`, or not, and can be made to follow a script."""

    def __init__(self, backend, ready=True, script=()):
        self._backend, self._ready, self._script = backend, ready, iter(script)
        self.steps, self.fed, self.recordings = [], 0, 0

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def sample(self, logits, draws):
        if (token := next(self._script, None)) is not None:
            draws = [replace(draw, biases={token: 1e4}) for draw in draws]
        return _Sampled(self._backend.sample(logits, draws), self._ready)

    def recorder(self, room):
        self.recordings += 1
        return _Recorder(self._backend.recorder(room), self)


class _Sampled:
    def __init__(self, inner, ready):
        self.inner, self.tokens, self.odds, self.queued = inner, inner.tokens, inner.odds, not ready

    def only(self, rows):
        return _Sampled(self.inner.only(rows), not self.queued)


class _Recorder:
    def __init__(self, inner, watched):
        self._inner, self._watched = inner, watched

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def finish(self):
        self._record = self._inner.finish()
        return self

    def replay(self, step, feed=None):
        self._watched.steps.append(step)
        self._watched.fed += feed is not None
        self._record.replay(step, feed and feed.inner)
