"""What the decoder and the engine ask of a device.

Work is described once to a `Recorder` and then replayed for each step. Replaying and sampling may return
before the device has finished; `read`, `synchronize` and `Sampled.tokens` wait for it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from puna.kernels.formats import Tensor
from puna.kernels.formats.cache import CACHE_TYPES, CacheType
from puna.kernels.limits import Limits
from puna.kernels.scoring import Distributions, Scored
from puna.kernels.step import PAGE_TOKENS, Span, StepShape

Floats = NDArray[np.float32]

Memory = Any
"""An allocation on the device. Only the backend that made it looks inside."""
Matrix = Any
"""Repacked weights on the device. Only the backend that made them looks inside."""


@dataclass(frozen=True)
class Rows:
    """f32 activations, one row a token."""

    memory: Memory
    count: int
    width: int
    stride: int
    """Floats from one row to the next. Those past `width` mean nothing, and may be NaN."""

    def first(self, count: int) -> "Rows":
        assert count <= self.count
        return replace(self, count=count)


@dataclass(frozen=True)
class Norm:
    """RMS normalization: x / sqrt(mean(x * x) + epsilon) * weight."""

    weight: Rows
    epsilon: float


@dataclass(frozen=True)
class Attention:
    """Softmax attention with rotary positions. A score is scaled, then capped, then given its ALiBi term."""

    heads: int
    kv_heads: int
    """Query head h uses KV head h // (heads // kv_heads)."""
    head_size: int
    """A multiple of 16 up to 256, or of 32 up to 512."""
    scale: float
    frequencies: tuple[float, ...]
    """Radians a position by which elements 2i and 2i + 1 of a query or key turn. head_size / 2 of them."""
    window: int = 0
    """If not 0, a query sees only the keys that are fewer than this many positions away."""
    softcap: float = 0
    """If not 0, a score s becomes softcap * tanh(s / softcap)."""
    slopes: tuple[float, ...] = ()
    """ALiBi, by query head: what a score loses for each position between query and key."""
    sinks: tuple[float, ...] = ()
    """By query head: one more score in the softmax, whose value is zero."""
    key_type: CacheType = CACHE_TYPES["f16"]
    value_type: CacheType = CACHE_TYPES["f16"]

    @property
    def page_bytes(self) -> int:
        """Of one layer's keys and values. Their order within a page is the backend's choice."""
        position = self.key_type.head_bytes(self.head_size) + self.value_type.head_bytes(self.head_size)
        return self.kv_heads * PAGE_TOKENS * position


@dataclass(frozen=True)
class Draw:
    """How to pick a token from one row of logits.

    The biases are added. Top-k, top-p and min-p then cut the candidates in that order, ranking equal logits
    by lower id and always keeping the best. The winner has the highest logit / temperature - log(-log(u)),
    where u = ((mix(key + id * 0x9E3779B97F4A7C15) >> 41) + 0.5) / 2**23 and mix is SplitMix64's finalizer.
    """

    key: int
    """64 random bits, derived from the seed and the position."""
    temperature: float
    """0 or less picks the highest logit."""
    top_k: int
    """0 or less keeps all."""
    top_p: float
    min_p: float
    biases: Mapping[int, float] = field(default_factory=dict)
    """By token id. Minus infinity bans a token."""


class Sampled(Protocol):
    """Tokens that the device is drawing."""

    def ready(self) -> bool: ...

    def tokens(self) -> list[int | None]:
        """One a draw: None where the logits held NaN or plus infinity, or nothing could be drawn."""


class Record(Protocol):
    def replay(self, step: Sequence[Span], feed: Sampled | None = None) -> None:
        """Run on `step`. With `feed`, the latest sampling, its tokens take the place of the step's."""


class Recorder(Protocol):
    """Notes operations in order. A record keeps alive all that they refer to.

    Each operation covers the `count` rows of its output. Rows past the step's own hold anything.
    """

    def embed(self, out: Rows, table: Matrix) -> None:
        """out[i] = the row of `table` that token i names."""

    def project(self, out: Rows, x: Rows, norm: Norm, matrix: Matrix) -> None:
        """out = norm(x) @ matrix.T; for a gated matrix, silu(norm(x) @ gate.T) * (norm(x) @ up.T)."""

    def accumulate(self, out: Rows, x: Rows, matrix: Matrix) -> None:
        """out += x @ matrix.T"""

    def attend(self, out: Rows, qkv: Rows, attention: Attention, cache: Memory) -> None:
        """Rotate the queries and keys, add the keys and values to the cache, and attend to it.

        A row of `qkv` is all query heads, then all key heads, then all value heads. It may be overwritten.
        """

    def select(self, out: Rows, x: Rows) -> None:
        """out[i] = the row of `x` for the i-th token that needs logits."""

    def finish(self) -> Record: ...


class Backend(Protocol):
    """One device. A failed allocation raises `OutOfMemoryError`."""

    name: str
    """"CPU" or "CUDA"."""
    description: str
    """The processor or the card, for people to read."""

    def free_bytes(self) -> int: ...

    def load_matrix(self, parts: Sequence[Tensor], gated: bool = False) -> Matrix:
        """Stack up to three matrices of equal width, in any formats; if `gated`, they are gate and up.

        Every part of a stack but the last has a multiple of 16 rows.
        """

    def dequantize(self, matrix: Matrix) -> Floats:
        """The weights of a matrix with one part."""

    def rows(self, count: int, width: int) -> Rows:
        """Room for activations, not initialized."""

    def write(self, rows: Rows, values: Floats) -> None: ...

    def read(self, rows: Rows) -> Floats: ...

    def grow(self, cache: Memory | None, byte_count: int) -> Memory:
        """Room for one layer's pages, which starts with the contents of `cache`. The rest holds anything."""

    def bucket(self, shape: StepShape) -> StepShape:
        """The room of the record that serves steps of this shape. A bucket is its own bucket."""

    def recorder(self, room: StepShape) -> Recorder: ...

    def sample(self, logits: Rows, draws: Sequence[Draw]) -> Sampled:
        """Draw from the first rows of `logits`, which may be overwritten."""

    def score(self, logits: Rows, targets: Sequence[int], base: Distributions | None, keep: bool) -> Scored:
        """Judge the first rows of `logits` by `targets` and beside `base`. `keep` makes a base of them."""

    def measure_limits(self) -> Limits:
        """This takes a second or two, and 1 GiB."""

    def synchronize(self) -> None: ...

    def close(self) -> None:
        """Stop threads and give memory back."""
