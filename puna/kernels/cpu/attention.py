"""Paged attention with an online softmax.

A page holds, for each KV head, f16 keys as [head_size][position] and then values as [position][head_size], so
that both products broadcast a scalar against a contiguous vector. A query row is one head of one token; a
task's rows all use one KV head, and pass over each page while it is in L1.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from puna.kernels.cpu.attention_plan import Task, block_tokens
from puna.kernels.cpu.builder import (
    F32,
    I16,
    Builder,
    ByteRows,
    FloatRows,
    IntegerRows,
    Integers,
    Pointer,
    Table,
    Value,
)
from puna.kernels.cpu.elementary import LOG2_E, exp2
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import LINE_BYTES
from puna.kernels.step import PAGE_TOKENS

_TILE_ROWS = 6
_HEADROOM = 8.0
"""A score may pass the row's reference by this many powers of two before the sums are rescaled."""
_SCORE_STRIDE = 2 * PAGE_TOKENS + 16
"""Floats. A page of scores, and room for a mask that starts anywhere among them."""


class Heads(NamedTuple):
    kv_heads: int
    share: int
    """Query heads for each KV head."""
    size: int

    @property
    def state_floats(self) -> int:
        """A row's state: weighted values, the sum of weights by lane, the reference score, and the query."""
        return 2 * self.size + 32

    @property
    def block_bytes(self) -> int:
        return 4 * self.state_floats * (block_tokens(self.share) * self.share + _TILE_ROWS)

    def tile_rows(self, generating: bool) -> int:
        """Generation has only `share` rows, which the fewest possible tiles divide evenly."""
        return ceil(self.share / ceil(self.share / _TILE_ROWS)) if generating else _TILE_ROWS

    def keys(self, page: Pointer, kv_head: Value) -> Pointer:
        return page.view(I16) + kv_head * (2 * PAGE_TOKENS * self.size)

    def values(self, page: Pointer, kv_head: Value) -> Pointer:
        return self.keys(page, kv_head) + PAGE_TOKENS * self.size


class _State(NamedTuple):
    values: Pointer
    weights: Pointer
    reference: Pointer
    query: Pointer

    @classmethod
    def of(cls, heads: Heads, block: Pointer, row: Value) -> "_State":
        start = block.view(F32) + row * heads.state_floats
        return cls(start, start + heads.size, start + (heads.size + 16), start + (heads.size + 32))


def _field(task: Pointer, name: str) -> Value:
    return task[Task._fields.index(name)]


def _head(heads: Heads, rows: Table, task: Pointer, kv_head: Value, row: Value) -> Pointer:
    """Where a query row lies among the step's activations."""
    token = _field(task, "token") + row // heads.share
    return rows[token] + (kv_head * heads.share + row % heads.share) * heads.size


def _rotate(b: Builder, x: Pointer, turns: Pointer, lanes: int) -> Value:
    """Multiply as complex numbers. `turns` holds a cosine and a sine for each pair."""
    pairs, turn = x.load(lanes), turns.load(lanes)
    cosines, sines = turn.shuffle(i & ~1 for i in range(lanes)), turn.shuffle(i | 1 for i in range(lanes))
    swapped = pairs.shuffle(i ^ 1 for i in range(lanes)) * b.vector(F32, [-1.0, 1.0] * (lanes // 2))
    return pairs.fma(cosines, swapped * sines)


def append(
    b: Builder,
    isa: Isa,
    heads: Heads,
    *,
    item: Value,
    cache: ByteRows,
    qkv: FloatRows,
    turns: FloatRows,
    tasks: IntegerRows,
    pages: Integers,
) -> None:
    """Add to the cache one KV head's keys and values for a task's tokens."""
    task, kv_head = tasks[item // heads.kv_heads], item % heads.kv_heads
    with b.when(_field(task, "first_page").equals(0)), b.loop(0, _field(task, "tokens")) as index:
        token, position = _field(task, "token") + index, _field(task, "position") + index
        page, slot = cache[pages[_field(task, "table") + position // PAGE_TOKENS]], position % PAGE_TOKENS
        key = qkv[token] + (kv_head + heads.kv_heads * heads.share) * heads.size
        value = key + heads.kv_heads * heads.size
        with b.loop(0, heads.size, isa.lanes) as at:
            halves = isa.to_half(_rotate(b, key + at, turns[token] + at, isa.lanes))
            for lane in range(isa.lanes):
                heads.keys(page, kv_head)[(at + lane) * PAGE_TOKENS + slot] = halves.lane(lane)
            heads.values(page, kv_head)[slot * heads.size + at] = isa.to_half((value + at).load(isa.lanes))


def _product(
    b: Builder,
    isa: Isa,
    out: Sequence[Pointer],
    left: Sequence[Pointer],
    right: Pointer,
    width: int,
    columns: Value | int,
    depth: Value | int,
    upcoming: Pointer,
    add: bool,
) -> None:
    """out = left @ right[:depth, :columns], for f16 rows of `width`. It prefetches as much of `upcoming`."""
    most = min(4, (isa.registers - 2) // (len(out) + 1))
    span = max(n for n in range(1, most + 1) if width % (n * isa.lanes) == 0) * isa.lanes
    starts = range(0, span, isa.lanes)
    zero = b.constant(F32[isa.lanes], 0.0)
    with b.loop(0, columns, span) as column:
        sums = [
            [b.variable((row + column + at).load(isa.lanes) if add else zero) for at in starts] for row in out
        ]
        with b.loop(0, depth) as k:
            for at in range(0, span, LINE_BYTES // 2):
                (upcoming + column * depth + k * span + at).prefetch()
            vectors = [isa.from_half((right + k * width + column + at).load(isa.lanes)) for at in starts]
            for row, slots in zip(left, sums, strict=True):
                for vector, slot in zip(vectors, slots, strict=True):
                    slot.store(vector.fma(row[k], slot.load()))
        for row, slots in zip(out, sums, strict=True):
            for at, slot in zip(starts, slots, strict=True):
                row[column + at] = slot.load()


def _soften(b: Builder, isa: Isa, heads: Heads, scores: Pointer, state: _State, visible: Value) -> None:
    """Turn a row's scores for one page into weights. Only the first `visible` count."""
    starts = range(0, PAGE_TOKENS, isa.lanes)
    with b.when(visible < PAGE_TOKENS):
        scores[visible.max(0)] = b.constant(F32[PAGE_TOKENS], float("-inf"))
    highest = scores.load(PAGE_TOKENS).reduce(Value.max)
    with b.when(highest > state.reference[0] + _HEADROOM):
        shrink = exp2(state.reference[0] - highest)
        state.reference[0] = highest
        with b.loop(0, heads.size + isa.lanes, isa.lanes) as at:  # the weights follow the values
            state.values[at] = (state.values + at).load(isa.lanes) * shrink
    reference, total = state.reference[0], state.weights.load(isa.lanes)
    for start in starts:
        scores[start] = weights = exp2((scores + start).load(isa.lanes) - reference)
        total += weights
    state.weights.store(total)


def attend(
    b: Builder,
    isa: Isa,
    heads: Heads,
    scale: float,
    tile_rows: int,
    *,
    item: Value,
    thread: Value,
    out: FloatRows,
    qkv: FloatRows,
    cache: ByteRows,
    turns: FloatRows,
    tasks: IntegerRows,
    pages: Integers,
    scratch: ByteRows,
    parts: ByteRows,
) -> None:
    """One task for one KV head. A task that is part of a block leaves its states in `parts`."""
    task, kv_head = tasks[item // heads.kv_heads], item % heads.kv_heads
    rows, whole = _field(task, "tokens") * heads.share, _field(task, "parts").equals(1)
    block = scratch[thread].choose(whole, parts[_field(task, "part") * heads.kv_heads + kv_head])
    scores = b.array(F32, tile_rows * _SCORE_STRIDE)

    with b.loop(0, (rows + (tile_rows - 1)) // tile_rows * tile_rows) as row:
        state, real = _State.of(heads, block, row), row.min(rows - 1)
        query, turn = (
            _head(heads, qkv, task, kv_head, real),
            turns[_field(task, "token") + real // heads.share],
        )
        with b.loop(0, heads.size, isa.lanes) as at:
            state.query[at] = _rotate(b, query + at, turn + at, isa.lanes) * (scale * LOG2_E)
            state.values[at] = b.constant(F32[isa.lanes], 0.0)
        state.weights.store(b.constant(F32[isa.lanes], 0.0))
        state.reference[0] = b.constant(F32, -1e30)

    table, end_page = pages + _field(task, "table"), _field(task, "end_page")
    with b.loop(_field(task, "first_page"), end_page) as index:
        page, next_page = cache[table[index]], cache[table[(index + 1).min(end_page - 1)]]
        keys, values = heads.keys(page, kv_head), heads.values(page, kv_head)

        def visible(row: Value) -> Value:
            return _field(task, "position") + row.min(rows - 1) // heads.share + 1 - index * PAGE_TOKENS

        with b.loop(0, rows, tile_rows) as first:
            live = visible(first + (tile_rows - 1)).min(PAGE_TOKENS)
            states = [_State.of(heads, block, first + r) for r in range(tile_rows)]
            weights = [scores + r * _SCORE_STRIDE for r in range(tile_rows)]
            with b.when(live > 0):
                queries, sums = [state.query for state in states], [state.values for state in states]
                _product(b, isa, weights, queries, keys, PAGE_TOKENS, live, heads.size, values, add=False)
                with b.loop(0, tile_rows) as r:
                    state = _State.of(heads, block, first + r)
                    _soften(b, isa, heads, scores + r * _SCORE_STRIDE, state, visible(first + r))
                next_keys = heads.keys(next_page, kv_head)
                _product(b, isa, sums, weights, values, heads.size, heads.size, live, next_keys, add=True)

    with b.when(whole), b.loop(0, rows) as row:
        _normalize(b, isa, heads, _head(heads, out, task, kv_head, row), _State.of(heads, block, row))


def _normalize(b: Builder, isa: Isa, heads: Heads, out: Pointer, state: _State) -> None:
    factor = b.constant(F32, 1.0) / state.weights.load(isa.lanes).sum()
    with b.loop(0, heads.size, isa.lanes) as at:
        out[at] = (state.values + at).load(isa.lanes) * factor


def merge(
    b: Builder, isa: Isa, heads: Heads, *, item: Value, out: FloatRows, tasks: IntegerRows, parts: ByteRows
) -> None:
    """Add the parts of a split block to its first, in order, for one KV head."""
    task, kv_head = tasks[item // heads.kv_heads], item % heads.kv_heads
    first = _field(task, "part")
    with b.loop(0, _field(task, "tokens") * heads.share) as row:
        merged = _State.of(heads, parts[first * heads.kv_heads + kv_head], row)
        with b.loop(first + 1, first + _field(task, "parts")) as part:
            other = _State.of(heads, parts[part * heads.kv_heads + kv_head], row)
            reference = merged.reference[0].max(other.reference[0])
            keep, take = (exp2(state.reference[0] - reference) for state in (merged, other))
            merged.reference[0] = reference
            with b.loop(0, heads.size + isa.lanes, isa.lanes) as at:
                kept = (merged.values + at).load(isa.lanes) * keep
                merged.values[at] = (other.values + at).load(isa.lanes).fma(take, kept)
        _normalize(b, isa, heads, _head(heads, out, task, kv_head, row), merged)
