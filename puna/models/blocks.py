"""The parts of which every family's decoder is built. Each holds weights and records a few operations."""

from typing import NamedTuple

from puna.kernels.backend import Recorder
from puna.kernels.operands import (
    Activation,
    Attention,
    DeltaNet,
    Epilogue,
    Experts,
    Gate,
    Matrix,
    Memory,
    Norm,
    Rows,
)

CARRIED = ("x", "mixed", "inputs")
"""The buffers that still matter once the last layer has filled its cache."""


class Activations(dict[str, Rows]):
    """The buffers that all layers and all records share, each as wide as its widest use.

    x         the residual
    qkv       what a mixer takes
    mixed     what it gives
    hidden    within a feed-forward block
    scores    of a router
    branch    a result on its way to a post-norm
    spare     the result of a layer norm, or of experts on their way to a post-norm
    inputs    every layer's own embedding, side by side
    low       within an adapter
    """

    def selected(self, ops: Recorder) -> "Activations":
        """Only the rows that need logits."""
        rows = Activations((name, buffer.first(self["logits"].count)) for name, buffer in self.items())
        for name in filter(self.__contains__, CARRIED):
            rows[name] = self[f"selected_{name}"]
            ops.select(rows[name], self[name])
        return rows


class Adapter(NamedTuple):
    """A LoRA term: x @ down.T @ up.T."""

    down: Matrix
    up: Matrix
    rank: int


class Linear(NamedTuple):
    """A matmul, and the norms around it."""

    norm: Norm | None
    matrix: Matrix
    width: int
    """Of the result."""
    epilogue: Epilogue
    adapter: Adapter | None = None
    post_norm: Norm | None = None
    carry: float = 1
    """Multiplies the sum after a post-norm."""

    def project(self, ops: Recorder, rows: Activations, out: Rows, x: Rows) -> Rows:
        """The result fills the first columns of `out`."""
        out, norm = out.columns(0, self.width), self.norm
        if norm and norm.bias:
            ops.blend(rows["spare"], x, norm)
            x, norm = rows["spare"], None
        ops.project(out, x, norm, self.matrix, self.epilogue)
        self._adapt(ops, rows, out, x, norm)
        return out

    def add(self, ops: Recorder, rows: Activations, out: Rows, x: Rows) -> None:
        if self.post_norm:
            branch = self.project(ops, rows, rows["branch"], x)
            ops.blend(out, branch, self.post_norm, add=True, scale=self.carry)
        else:
            ops.accumulate(out, x, self.matrix, self.epilogue)
            self._adapt(ops, rows, out, x, None)

    def _adapt(self, ops: Recorder, rows: Activations, out: Rows, x: Rows, norm: Norm | None) -> None:
        if self.adapter:
            low = rows["low"].columns(0, self.adapter.rank)
            ops.project(low, x, norm, self.adapter.down)
            ops.accumulate(out, low, self.adapter.up, Epilogue(scale=self.epilogue.scale))


class LayerInputs(NamedTuple):
    """Every layer's own embedding: scale * (a table's row + norm(a projection of x))."""

    table: Matrix
    projection: Linear
    norm: Norm
    scale: float


class Embedding(NamedTuple):
    table: Matrix
    scale: float
    positions: Matrix | None
    inputs: LayerInputs | None
    adapter: Adapter | None
    """Its `down` is a table too."""

    def record(self, ops: Recorder, rows: Activations) -> None:
        x = rows["x"]
        ops.embed(x, self.table)
        if self.adapter:
            low = rows["low"].columns(0, self.adapter.rank)
            ops.embed(low, self.adapter.down)
            ops.accumulate(x, low, self.adapter.up)
        if self.scale != 1:
            ops.blend(x, x, scale=self.scale)
        if self.positions is not None:
            ops.embed(rows["spare"], self.positions, by_position=True)
            ops.blend(x, rows["spare"], add=True)
        if self.inputs:
            table, projection, norm, scale = self.inputs
            ops.embed(rows["inputs"], table)
            projected = projection.project(ops, rows, rows["hidden"], x)
            ops.blend(rows["inputs"], projected, norm, add=True, scale=scale)


class Attending(NamedTuple):
    qkv: Linear
    """If `gated`, the gates come before the queries."""
    attention: Attention
    head_norms: tuple[Norm, Norm] | None
    value_norm: Norm | None
    gated: bool

    def record(self, ops: Recorder, rows: Activations, cache: Memory) -> Rows:
        attention = self.attention
        mixed = rows["mixed"].columns(0, attention.heads * attention.head_size)
        projected = self.qkv.project(ops, rows, rows["qkv"], rows["x"])
        qkv = projected.columns(mixed.width * self.gated, projected.width - mixed.width * self.gated)
        if self.value_norm:
            keys = attention.kv_heads * attention.head_size
            values = qkv.columns(qkv.width - keys, keys)
            ops.blend(values, values, self.value_norm)
        ops.attend(mixed, qkv, attention, cache, self.head_norms)
        if self.gated:
            ops.blend(mixed, mixed, gate=Gate(projected.columns(0, mixed.width), "sigmoid"))
        return mixed


class Recurring(NamedTuple):
    qkv: Linear
    """After the values come their gates, and then the rates."""
    net: DeltaNet
    norm: Norm

    def record(self, ops: Recorder, rows: Activations, states: Memory) -> Rows:
        sizes, channels = self.net.sizes, self.net.sizes.channels
        mixed = rows["mixed"].columns(0, sizes.value_heads * sizes.value_size)
        projected = self.qkv.project(ops, rows, rows["qkv"], rows["x"])
        rates = projected.columns(channels + mixed.width, 2 * sizes.value_heads)
        ops.recur(mixed, projected.columns(0, channels), rates, self.net, states)
        ops.blend(mixed, mixed, self.norm, Gate(projected.columns(channels, mixed.width), "silu"))
        return mixed


class Dense(NamedTuple):
    up: Linear
    down: Linear
    late_gate: Activation | None = None
    """An adapter's term must come before the activation. Then `up` gives up and the gate side by side."""

    def record(self, ops: Recorder, rows: Activations) -> None:
        self.down.add(ops, rows, rows["x"], self.hidden(ops, rows))

    def hidden(self, ops: Recorder, rows: Activations) -> Rows:
        hidden = self.up.project(ops, rows, rows["hidden"], rows["x"])
        if self.late_gate:
            hidden, gate = (hidden.columns(start, hidden.width // 2) for start in (0, hidden.width // 2))
            ops.blend(hidden, hidden, gate=Gate(gate, self.late_gate))
        return hidden


class Routed(NamedTuple):
    """Experts, and perhaps a dense block that every token takes."""

    router: Linear
    """One more score may follow the experts': the gate of the dense block."""
    norm: Norm
    experts: Experts
    dense: Dense | None
    post_norms: tuple[Norm, Norm] | None
    """Of the dense block's result and of the experts'. The dense block's own post-norm is for their sum."""

    def record(self, ops: Recorder, rows: Activations) -> None:
        x, count, dense = rows["x"], self.experts.count, self.dense
        scores = self.router.project(ops, rows, rows["scores"], x)
        if not dense:
            ops.consult(x, x, self.norm, scores, self.experts)
        elif not self.post_norms:
            hidden = dense.hidden(ops, rows)
            ops.blend(hidden, hidden, gate=Gate(scores.columns(count, 1), "sigmoid"))
            ops.consult(x, x, self.norm, scores.columns(0, count), self.experts)
            dense.down.add(ops, rows, x, hidden)
        else:
            branch = dense.down.project(ops, rows, rows["branch"], dense.hidden(ops, rows))
            routed = rows["spare"]
            ops.blend(branch, branch, self.post_norms[0])
            ops.blend(routed, x, scale=0)
            ops.consult(routed, x, self.norm, scores, self.experts)
            ops.blend(branch, routed, self.post_norms[1], add=True)
            ops.blend(x, branch, dense.down.post_norm, add=True, scale=dense.down.carry)


class LayerInput(NamedTuple):
    """Adds a layer's own embedding to the residual, through a gate."""

    layer: int
    gate: Linear
    projection: Linear

    def record(self, ops: Recorder, rows: Activations) -> None:
        gate = self.gate.project(ops, rows, rows["hidden"], rows["x"])
        own = rows["inputs"].columns(self.layer * gate.width, gate.width)
        ops.blend(own, own, gate=Gate(gate, "gelu"))
        self.projection.add(ops, rows, rows["x"], own)
