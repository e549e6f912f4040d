"""What the decoder and the engine ask of a device.

Work is described once to a `Recorder` and then replayed for each step. Replaying and sampling may return
before the device has finished; `read`, `synchronize` and `Sampled.tokens` wait for it.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

from puna.kernels.draws import Draw, Sampled
from puna.kernels.formats import Tensor
from puna.kernels.limits import Limits
from puna.kernels.operands import (
    PLAIN,
    Attention,
    DeltaNet,
    Epilogue,
    Experts,
    Floats,
    Gate,
    Matrix,
    Memory,
    Norm,
    Rows,
)
from puna.kernels.scoring import Distributions, Scored
from puna.kernels.step import Span, StepShape


class Record(Protocol):
    def replay(self, step: Sequence[Span], feed: Sampled | None = None) -> None:
        """Run on `step`. With `feed`, the latest sampling, its tokens take the place of the step's."""

    def parts(self, step: Sequence[Span], feed: Sampled | None = None) -> Iterator[None]:
        """The same, yielding once each part is queued."""


class Recorder(Protocol):
    """Notes operations in order. A record keeps alive all that they refer to.

    Each operation covers the `count` rows of its output. Rows past the step's own hold anything.
    """

    def embed(self, out: Rows, table: Matrix, by_position: bool = False) -> None:
        """out[i] = the row of `table` that token i names, or its position. Past the table, the last row."""

    def project(
        self, out: Rows, x: Rows, norm: Norm | None, matrix: Matrix, epilogue: Epilogue = PLAIN
    ) -> None:
        """out = epilogue(norm(x) @ matrix.T). The norm is RMS over the whole row, without a bias."""

    def accumulate(self, out: Rows, x: Rows, matrix: Matrix, epilogue: Epilogue = PLAIN) -> None:
        """out += epilogue(x @ matrix.T), where the epilogue has only a bias and a scale."""

    def blend(
        self,
        out: Rows,
        x: Rows,
        norm: Norm | None = None,
        gate: Gate | None = None,
        add: bool = False,
        scale: float = 1,
    ) -> None:
        """out = scale * (norm(x) * gate, plus out if `add`).

        `out` may be `x`. The width, and a norm's, is a multiple of 4.
        """

    def attend(
        self,
        out: Rows,
        qkv: Rows,
        attention: Attention,
        cache: Memory,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        """Norm and rotate the queries and keys, add the keys and values to the cache, and attend to it.

        A row of `qkv` is all query heads, then all key heads, then all value heads. It may be overwritten.
        `head_norms` are RMS norms, a head wide, of the queries and of the keys.
        """

    def consult(self, out: Rows, x: Rows, norm: Norm, scores: Rows, experts: Experts) -> None:
        """out += a weighted sum of what the experts with the highest `scores` make of norm(x).

        The weights are the softmax of those scores, and equal scores rank by lower index. The terms are added
        in a fixed order. The norm is as for `project`, and `out` may be `x`.
        """

    def recur(self, out: Rows, qkv: Rows, rates: Rows, net: DeltaNet, states: Memory) -> None:
        """Take each sequence's tokens through `net` in order, and give each token its heads' results.

        `states` has `net.sizes.state_bytes` for each slot that a span names. Position 0 starts from zeros.
        """

    def select(self, out: Rows, x: Rows) -> None:
        """out[i] = the row of `x` for the i-th token that needs logits.

        From the first `select` on, every operation covers the rows that need logits, rather than the tokens.
        """

    def pause(self) -> None:
        """End one part of the record, which may be empty."""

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
        """Room for one layer's pages or states: the contents of `cache`, and then anything."""

    def copy(self, cache: Memory, to: int, source: int, byte_count: int) -> None:
        """Bytes within one allocation, after all that is queued."""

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
