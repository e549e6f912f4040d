"""The terms in which the decoder describes its operations to a backend."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.kernels.formats.cache import CACHE_TYPES, CacheType
from puna.kernels.step import PAGE_TOKENS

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

    def columns(self, start: int, width: int) -> "Rows":
        """A view. It starts at a multiple of 4, unless it is one wide; a matmul writes multiples of 16."""
        assert start + width <= self.width
        return replace(self, memory=self.memory[:, start:], width=width)


@dataclass(frozen=True)
class Norm:
    """RMS normalization: x / sqrt(mean(x * x) + epsilon) * weight.

    If the weight is narrower than the row, each run of that many is normalized by itself.
    """

    weight: Rows
    epsilon: float
    bias: Rows | None = None
    """Makes it a layer norm: the mean is taken from x first, and this is added last."""


Activation = Literal["silu", "gelu", "sigmoid", "clamped"]
"""GELU is the tanh form. "clamped" is gpt-oss's, for gated matrices only: with the gate g held below 7 and
up within 7 of zero, the result is g * sigmoid(1.702 * g) * (up + 1)."""


@dataclass(frozen=True)
class Gate:
    """A factor of activation(values), for each element, or for the whole row if `values` is one wide."""

    values: Rows
    activation: Activation


@dataclass(frozen=True)
class Epilogue:
    """What follows a matmul: the bias is added, that is scaled, and then activated or capped."""

    bias: Rows | None = None
    """One row. For a gated matrix, the gate's and up's alternate."""
    scale: float = 1
    activation: Activation | None = None
    """A gated matrix gives activation(gate) * up, and None there means SiLU."""
    softcap: float = 0
    """If not 0, y becomes softcap * tanh(y / softcap)."""


PLAIN = Epilogue()


@dataclass(frozen=True)
class Experts:
    """Gated feed-forward blocks, with widths in multiples of 16. Each matrix stacks all of theirs."""

    count: int
    """At most 1,024."""
    used: int
    """By each token; at most 16."""
    gate_up: Matrix
    down: Matrix
    activation: Activation = "silu"
    gate_up_bias: Rows | None = None
    """One row, laid out as an `Epilogue`'s for the whole matrix."""
    down_bias: Rows | None = None
    scales: Rows | None = None
    """One row: a factor on each expert's result."""


class Recurrence(NamedTuple):
    """The sizes of a `DeltaNet`."""

    key_heads: int
    value_heads: int
    """Value head h uses query and key head h % key_heads."""
    key_size: int
    """32, 64 or 128."""
    value_size: int
    """A multiple of 32."""

    @property
    def channels(self) -> int:
        """Queries, keys and values."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state_bytes(self) -> int:
        """Of one sequence: each S, and the last three inputs. Their order is the backend's choice."""
        return 4 * (self.value_heads * self.key_size * self.value_size + 3 * self.channels)


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net: linear attention whose state is a matrix S for each value head.

    A row of its input has all query heads, all key heads, then all value heads. Each column is convolved over
    the last four tokens and given SiLU. Queries and keys are divided by sqrt(sum(x * x) + 1e-6), and queries
    by sqrt(key_size) too. A row of rates has b for each value head, then a. Then, token by token:

        S *= exp(decay * softplus(a + step_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = q @ S
    """

    sizes: Recurrence
    taps: Rows
    """Four rows, the oldest token's first."""
    decay: Rows
    """One row, by value head. It is negative."""
    step_bias: Rows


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
    """If not 0, a query sees only the keys that are fewer than this many positions away, and the layer
    finds them by a span's `window_pages`."""
    softcap: float = 0
    """If not 0, a score s becomes softcap * tanh(s / softcap)."""
    slopes: tuple[float, ...] = ()
    """ALiBi, by query head: what a score loses for each position between query and key."""
    sinks: tuple[float, ...] = ()
    """By query head: one more score in the softmax, whose value is zero."""
    key_type: CacheType = CACHE_TYPES["f16"]
    value_type: CacheType = CACHE_TYPES["f16"]
    amplitude: float = 1
    """Multiplies the pairs that turn, in queries and in keys. They come first in a head."""
    sharpening: float = 0
    """If not 0, a query is multiplied by 1 + sharpening * log(1 + position // sharpening_period)."""
    sharpening_period: int = 1
    appends: bool = True
    """Otherwise the input has only queries, and an earlier layer has filled the cache."""

    @property
    def page_bytes(self) -> int:
        """Of one layer's keys and values. Their order within a page is the backend's choice."""
        position = self.key_type.head_bytes(self.head_size) + self.value_type.head_bytes(self.head_size)
        return self.kv_heads * PAGE_TOKENS * position
