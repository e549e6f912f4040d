"""What /metrics shows."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from puna.server.replies import Reply
from puna.server.stepper import Stepper

_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_OCCUPANCY = {
    "running": ("sequences_running", "Sequences that take part in steps."),
    "waiting": ("sequences_waiting", "Sequences that wait for a place or for pages."),
    "held_pages": ("cache_pages_held", "Pages of the cache that sequences hold."),
    "pages": ("cache_pages", "Pages that the cache has grown to."),
}


class Metrics:
    def __init__(self, stepper: Stepper) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"puna_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"puna_{name}_seconds", meaning, buckets=_BUCKETS, registry=registry)

        def reading(field: str) -> Callable[[], float]:
            return lambda: getattr(stepper.occupancy, field)

        self.requests = counter("requests", "Completion requests, by status; 499 is a disconnect.", "status")
        self._prompt = counter("prompt_tokens", "Tokens in prompts.")
        self._cached = counter("cached_tokens", "Tokens of prompts that were found in the cache.")
        self._generated = counter("generated_tokens", "Tokens written.")
        self.first_event = seconds("first_event", "From a streamed request to its first event.")
        self.duration = seconds("request", "From a request to the end of its answer.")
        for field, (name, meaning) in _OCCUPANCY.items():
            Gauge(f"puna_{name}", meaning, registry=registry).set_function(reading(field))

    def count(self, reply: Reply) -> None:
        usage = reply.usage()
        self._prompt.inc(usage["prompt_tokens"])
        self._cached.inc(usage["prompt_tokens_details"]["cached_tokens"])
        self._generated.inc(usage["completion_tokens"])
