"""The gated delta net: first all that is the same for every token, and then the recurrence.

A slot holds each head's state, then the last three inputs. The columns of a state are independent, so it
lies in strips, and a strip stays in L1 while all of a sequence's tokens pass over it.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from puna.kernels.cpu.activations import token_block
from puna.kernels.cpu.builder import (
    F32,
    I8,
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
from puna.kernels.cpu.elementary import activate, exp, inverse_root, softplus
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.memory import LINE_BYTES
from puna.kernels.operands import Recurrence
from puna.kernels.step import Span

SPAN_WORDS = 5

_HISTORY = 3
_EPSILON = 1e-6
_UNROLLED = 4


def mixed_floats(sizes: Recurrence) -> int:
    """A convolved row is followed by each value head's decay and rate."""
    return sizes.channels + 2 * sizes.value_heads


def _columns(sizes: Recurrence, head: Value) -> tuple[Value, Value, Value, Value]:
    """Where a value head finds its query, key, value and rates in a convolved row."""
    query, keys = head % sizes.key_heads * sizes.key_size, sizes.key_heads * sizes.key_size
    return query, query + keys, head * sizes.value_size + 2 * keys, head * 2 + sizes.channels


def _history(sizes: Recurrence, slot: Pointer, row: Value) -> Pointer:
    return slot.view(F32) + (row * sizes.channels + sizes.value_heads * sizes.key_size * sizes.value_size)


def spans_of(step: Sequence[Span]) -> list[tuple[int, ...]]:
    ends = accumulate(len(span.tokens) for span in step)
    return [
        (end - len(span.tokens), end, span.start, *span.slots) for span, end in zip(step, ends, strict=True)
    ]


class _Sequence(NamedTuple):
    first: Value
    end: Value
    fresh: Value
    source: Pointer
    target: Pointer

    @classmethod
    def of(cls, index: Value, spans: Table, states: Table) -> "_Sequence":
        first, end, position, source, target = (spans[index][word] for word in range(SPAN_WORDS))
        return cls(first, end, position.equals(0), states[source], states[target])

    def input(self, sizes: Recurrence, qkv: Table, zeros: Pointer, token: Value) -> Pointer:
        """The row of a token, which may be up to three before the first."""
        earlier = zeros.choose(self.fresh, _history(sizes, self.source, token - self.first + _HISTORY))
        return earlier.choose(token < self.first, qkv[token])


def convolve(
    b: Builder,
    isa: Isa,
    sizes: Recurrence,
    *,
    item: Value,
    mixed: FloatRows,
    qkv: FloatRows,
    rates: FloatRows,
    taps: FloatRows,
    decay: Floats,
    step_bias: Floats,
    states: ByteRows,
    spans: IntegerRows,
    owners: Integers,
    zeros: Floats,
    tokens: Integers,
    item_heads: Value,
) -> None:
    """For a few tokens: `item_heads` query and key heads, and the value heads that use them."""
    first_head, lanes = item * item_heads % sizes.key_heads, isa.lanes
    with token_block(item * item_heads // sizes.key_heads, tokens) as token:
        sequence, row = _Sequence.of(owners[token], spans, states), mixed[token]
        inputs = [sequence.input(sizes, qkv, zeros, token - (_HISTORY - tap)) for tap in range(_HISTORY + 1)]

        def mix(first: Value, size: int) -> Value:
            """Fill these columns, and give the sum of their squares."""
            squares = b.variable(b.constant(F32[lanes], 0.0))
            with b.loop(first, first + size, lanes) as at:
                total = b.constant(F32[lanes], 0.0)
                for tap, x in enumerate(inputs):
                    total = (x + at).load(lanes).fma((taps[tap] + at).load(lanes), total)
                row[at] = y = activate("silu", total)
                squares.store(y.fma(y, squares.load()))
            return squares.load().sum()

        with b.loop(first_head, first_head + item_heads) as key_head:
            for first, scale in zip(_columns(sizes, key_head), (sizes.key_size**-0.5, 1.0), strict=False):
                factor = inverse_root(mix(first, sizes.key_size) + _EPSILON) * scale
                with b.loop(first, first + sizes.key_size, lanes) as at:
                    row[at] = (row + at).load(lanes) * factor
            with b.loop(key_head, sizes.value_heads, sizes.key_heads) as head:
                _, _, value, pair = _columns(sizes, head)
                mix(value, sizes.value_size)
                step = softplus(rates[token][head + sizes.value_heads] + step_bias[head])
                row[pair] = exp(decay[head] * step)
                row[pair + 1] = activate("sigmoid", rates[token][head])


def remember(
    b: Builder,
    isa: Isa,
    sizes: Recurrence,
    *,
    item: Value,
    qkv: FloatRows,
    states: ByteRows,
    spans: IntegerRows,
    zeros: Floats,
) -> None:
    """Keep one sequence's last inputs. The oldest goes first, as the others may move down in one slot."""
    sequence = _Sequence.of(item, spans, states)
    with b.loop(0, _HISTORY) as row:
        source = sequence.input(sizes, qkv, zeros, sequence.end - _HISTORY + row)
        with b.loop(0, sizes.channels, isa.lanes) as at:
            _history(sizes, sequence.target, row)[at] = (source + at).load(isa.lanes)


def recur(
    b: Builder,
    isa: Isa,
    sizes: Recurrence,
    *,
    item: Value,
    out: FloatRows,
    mixed: FloatRows,
    states: ByteRows,
    spans: IntegerRows,
) -> None:
    """One value head of one sequence. The pass that updates a strip also takes the query and the next key."""
    sequence, head = _Sequence.of(item // sizes.value_heads, spans, states), item % sizes.value_heads
    query, key, value, pair = _columns(sizes, head)
    strip = min(32, isa.lanes * isa.registers // 8)
    zero = b.constant(F32[strip], 0.0)
    with b.loop(0, sizes.value_size, strip) as column:
        offset = (head * sizes.value_size + column) * sizes.key_size
        before, state = (
            (slot.view(F32) + offset).view(zero.type) for slot in (sequence.source, sequence.target)
        )
        recalled = b.variable(zero)
        with b.loop(0, sizes.key_size) as i:
            state[i] = held = sequence.fresh.select(zero, before[i])
            recalled.store(held.fma(mixed[sequence.first][key + i], recalled.load()))
        with b.loop(sequence.first, sequence.end) as token:
            row, next_row = mixed[token], mixed[(token + 1).min(sequence.end - 1)]
            for at in range(0, sizes.key_size, LINE_BYTES // 4):
                for start in query, key:
                    (mixed[token + 2] + start + at).prefetch()
            for pointer in (
                mixed[token + 2] + value + column,
                mixed[token + 2] + pair,
                out[token + 2] + head * sizes.value_size + column,
            ):
                pointer.prefetch()
            decay, result = row[pair], b.variable(zero)
            change = ((row + value + column).load(strip) - recalled.load() * decay) * row[pair + 1]
            recalled.store(zero)
            with b.loop(0, sizes.key_size, _UNROLLED) as top:
                for i in (top + step for step in range(_UNROLLED)):
                    state[i] = held = state[i].fma(decay, change * row[key + i])
                    result.store(held.fma(row[query + i], result.load()))
                    recalled.store(held.fma(next_row[key + i], recalled.load()))
                for line in range(0, 4 * strip * _UNROLLED, LINE_BYTES):
                    ((before + sizes.key_size + top).view(I8) + line).prefetch()
            out[token][head * sizes.value_size + column] = result.load()
