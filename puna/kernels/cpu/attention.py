"""Paged attention with an online softmax.

A page holds each KV head's keys and then its values. A query row is one head of one token; a task's rows all
use one KV head, and pass over each page while it is in L1. Scores are in powers of two.
"""

from math import ceil, inf
from typing import NamedTuple

from puna.kernels.cpu.attention_plan import Task, block_tokens
from puna.kernels.cpu.builder import (
    F32,
    Builder,
    ByteRows,
    FloatRows,
    Floats,
    IntegerRows,
    Integers,
    Pointer,
    Table,
    Value,
)
from puna.kernels.cpu.cache_pages import Keys, Values
from puna.kernels.cpu.elementary import LOG2_E, exp2, tanh
from puna.kernels.cpu.isa import Isa
from puna.kernels.formats.cache import CACHE_TYPES, CacheType
from puna.kernels.step import PAGE_TOKENS

_TILE_ROWS = 6
_HEADROOM = 8.0
"""A score may pass the row's reference by this many powers of two before the sums are rescaled."""
_LINES_AHEAD = 6
"""Cache lines of the next keys to fetch during a row's softmax, when memory would otherwise be idle."""
_SCORE_STRIDE = 2 * PAGE_TOKENS + 16
"""Floats. A page of scores, and room for a mask that starts among them or ends among the next row's."""


class Heads(NamedTuple):
    kv_heads: int
    share: int
    """Query heads for each KV head."""
    size: int
    key_type: CacheType = CACHE_TYPES["f16"]
    value_type: CacheType = CACHE_TYPES["f16"]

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

    def in_page(self, isa: Isa, page: Pointer, kv_head: Value) -> tuple[Keys, Values]:
        keys, values = (PAGE_TOKENS * kind.head_bytes(self.size) for kind in (self.key_type, self.value_type))
        start = page + kv_head * (keys + values)
        return (
            Keys(page.b, isa, self.key_type, self.size, start),
            Values(page.b, isa, self.value_type, self.size, start + keys),
        )


class Features(NamedTuple):
    """As in `Attention`. Slopes and sinks are arguments, so layers that differ in them share a kernel."""

    window: int = 0
    softcap: float = 0
    has_slopes: bool = False
    has_sinks: bool = False


_PLAIN = Features()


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
    with b.when(_field(task, "leads") > 0), b.loop(0, _field(task, "tokens")) as index:
        token, position = _field(task, "token") + index, _field(task, "position") + index
        page, slot = cache[pages[_field(task, "table") + position // PAGE_TOKENS]], position % PAGE_TOKENS
        key = qkv[token] + (kv_head + heads.kv_heads * heads.share) * heads.size
        value = key + heads.kv_heads * heads.size
        keys, values = heads.in_page(isa, page, kv_head)
        keys.write(slot, lambda at, count: _rotate(b, key + at, turns[token] + at, count))
        values.write(slot, lambda at, count: (value + at).load(count))


def _visible(features: Features, task: Pointer, position: Value, page_start: Value) -> tuple[Value, Value]:
    """The first and the end of the slots of a page that a query at `position` sees."""
    first, end = page_start, (position + 1).max(_field(task, "open_end"))
    if features.window:
        first, end = position - (features.window - 1), end.min(position + features.window)
    return (first - page_start).max(0).min(PAGE_TOKENS), (end - page_start).max(0).min(PAGE_TOKENS)


def _adjust(b: Builder, isa: Isa, features: Features, scores: Pointer, slope: Pointer, behind: Value) -> None:
    """Cap a row's scores and add ALiBi's term. The page starts `behind` positions before the query."""
    with b.loop(0, PAGE_TOKENS, isa.lanes) as slot:
        x = (scores + slot).load(isa.lanes)
        if cap := features.softcap * LOG2_E:
            x = tanh(x * (1 / cap)) * cap
        if features.has_slopes:
            ahead = (slot - behind).to(F32) + b.vector(F32, map(float, range(isa.lanes)))
            x = ahead.max(-ahead).fma(slope.load() * -LOG2_E, x)
        scores[slot] = x


def _mask(b: Builder, scores: Pointer, first: Value, end: Value) -> None:
    hidden = b.constant(F32[PAGE_TOKENS], -inf)
    with b.when(first > 0):
        scores[first - PAGE_TOKENS] = hidden
    with b.when(end < PAGE_TOKENS):
        scores[end] = hidden


def _soften(b: Builder, isa: Isa, heads: Heads, scores: Pointer, state: _State) -> None:
    """Turn a row's scores for one page into weights."""
    highest = scores.load(PAGE_TOKENS).reduce(Value.max)
    with b.when(highest > state.reference[0] + _HEADROOM):
        shrink = exp2(state.reference[0] - highest)
        state.reference[0] = highest
        with b.loop(0, heads.size + isa.lanes, isa.lanes) as at:  # the weights follow the values
            state.values[at] = (state.values + at).load(isa.lanes) * shrink
    reference, total = state.reference[0], state.weights.load(isa.lanes)
    for start in range(0, PAGE_TOKENS, isa.lanes):
        scores[start] = weights = exp2((scores + start).load(isa.lanes) - reference)
        total += weights
    state.weights.store(total)


def attend(
    b: Builder,
    isa: Isa,
    heads: Heads,
    scale: float,
    tile_rows: int,
    features: Features = _PLAIN,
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
    slopes: Floats,
    sinks: Floats,
) -> None:
    """One task for one KV head. A task that is part of a block leaves its states in `parts`."""
    task, kv_head = tasks[item // heads.kv_heads], item % heads.kv_heads
    rows, whole = _field(task, "tokens") * heads.share, _field(task, "parts").equals(1)
    block = scratch[thread].choose(whole, parts[_field(task, "part") * heads.kv_heads + kv_head])
    scores = b.array(F32, PAGE_TOKENS + tile_rows * _SCORE_STRIDE) + PAGE_TOKENS

    def query_head(row: Value) -> Value:
        return kv_head * heads.share + row % heads.share

    def position(row: Value) -> Value:
        return _field(task, "position") + row.min(rows - 1) // heads.share

    with b.loop(0, (rows + (tile_rows - 1)) // tile_rows * tile_rows) as row:
        state, real = _State.of(heads, block, row), row.min(rows - 1)
        query = _head(heads, qkv, task, kv_head, real)
        turn = turns[_field(task, "token") + real // heads.share]
        with b.loop(0, heads.size, isa.lanes) as at:
            state.query[at] = _rotate(b, query + at, turn + at, isa.lanes) * (scale * LOG2_E)
            state.values[at] = b.constant(F32[isa.lanes], 0.0)
        state.weights.store(b.constant(F32[isa.lanes], 0.0))
        state.reference[0] = b.constant(F32, -1e30)
        if features.has_sinks:
            with b.when(_field(task, "leads") > 0):
                state.reference[0] = (sinks[query_head(row)] * LOG2_E).max(-1e30)
                state.weights[0] = b.constant(F32, 1.0)

    table, end_page = pages + _field(task, "table"), _field(task, "end_page")
    with b.loop(_field(task, "first_page"), end_page) as index:
        keys, values = heads.in_page(isa, cache[table[index]], kv_head)
        next_keys, _ = heads.in_page(isa, cache[table[(index + 1).min(end_page - 1)]], kv_head)
        page_start = index * PAGE_TOKENS
        with b.loop(0, rows, tile_rows) as top:
            first, _end = _visible(features, task, position(top), page_start)
            _first, end = _visible(features, task, position(top + (tile_rows - 1)), page_start)
            states = [_State.of(heads, block, top + r) for r in range(tile_rows)]
            weights = [scores + r * _SCORE_STRIDE for r in range(tile_rows)]
            with b.when(first < end):
                keys.score(weights, [state.query for state in states], first, end, upcoming=values)
                with b.loop(top, top + tile_rows) as row:
                    with b.when(top.equals(0)):
                        next_keys.prefetch(row * _LINES_AHEAD, _LINES_AHEAD)
                    own = scores + (row - top) * _SCORE_STRIDE
                    if features.softcap or features.has_slopes:
                        _adjust(b, isa, features, own, slopes + query_head(row), position(row) - page_start)
                    _mask(b, own, *_visible(features, task, position(row), page_start))
                    _soften(b, isa, heads, own, _State.of(heads, block, row))
                values.weigh([state.values for state in states], weights, first, end, upcoming=next_keys)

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
