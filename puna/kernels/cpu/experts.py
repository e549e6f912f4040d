"""Mixtures of experts, as three matmuls over runs of tokens.

A pair is a token and one of its experts. Pairs are sorted by expert, so that each expert's inputs form a
run. Runs are listed by length, and each list is multiplied with the tile that suits it.
"""

from functools import partial

import numpy as np

from puna.kernels.cpu import amx, tiles
from puna.kernels.cpu.activations import TOKENS_PER_ITEM, Form, token_block
from puna.kernels.cpu.builder import F32, I32, I64, Builder, FloatRows, Floats, IntegerRows, Integers, Value
from puna.kernels.cpu.elementary import exp
from puna.kernels.cpu.isa import Isa
from puna.kernels.cpu.matmul import RUN_WORDS
from puna.kernels.cpu.matmul_plan import Arguments, Count, Planner, Stages, over_parts
from puna.kernels.cpu.pool import Call
from puna.kernels.cpu.weights import Matrix, Part, gather
from puna.kernels.formats import Bytes
from puna.kernels.operands import Epilogue, Experts, Norm, Rows
from puna.kernels.rounding import ceil_div

_LENGTHS = (192, amx.TOKENS - 1, 16, 8, 6, 4, 3, 2, 1)
"""Of the longest run in each list. The first is a whole number of every tile, and longer runs are cut."""
_INDEX_MASK = 0xFFFF


def _rank(score: Value, expert: Value) -> Value:
    """Grows with the score, and then falls with the index. NaN is highest, so that it shows."""
    bits = (score + 0.0).view(I32)
    ordered = score.equals(score).select((bits < 0).select(bits ^ 0x7FFFFFFF, bits), 0x7FFFFFFF)
    return ordered.to(I64) << 16 | expert ^ _INDEX_MASK


def choose(
    b: Builder,
    isa: Isa,
    used: int,
    *,
    item: Value,
    chosen: Integers,
    weights: Floats,
    scores: FloatRows,
    scales: Floats,
    count: Value,
    tokens: Integers,
) -> None:
    """Each token's experts, best first, and the weights of their results."""
    with token_block(item, tokens) as token:
        best = [b.variable(b.index(-(2**63))) for _ in range(used)]
        with b.loop(0, count) as expert:
            rank = _rank(scores[token][expert], expert)
            for slot in best:
                held = slot.load()
                slot.store(held.max(rank))
                rank = held.min(rank)
        experts = [~slot.load() & _INDEX_MASK for slot in best]
        odds = [exp(scores[token][expert] - scores[token][experts[0]]) for expert in experts]
        total = sum(odds[1:], odds[0])
        for index, (expert, share) in enumerate(zip(experts, odds, strict=True)):
            chosen[token * used + index] = expert
            weights[token * used + index] = share / total * scales[expert]


def sort(
    b: Builder,
    isa: Isa,
    *,
    places: Integers,
    sources: Integers,
    runs: IntegerRows,
    run_counts: Integers,
    pairs: Integers,
    chosen: Integers,
    cursors: Integers,
    count: Value,
    used: Value,
    tokens: Integers,
) -> None:
    """Give each pair its place among the sorted, and each place its token, and list the runs."""
    pairs[0] = tokens[0] * used
    run_counts.store(b.constant(I64[len(_LENGTHS)], 0))
    with b.loop(0, count) as expert:
        cursors[expert] = b.index(0)
    with b.loop(0, pairs[0]) as pair:
        cursors[chosen[pair]] += 1
    total = b.variable(b.index(0))
    with b.loop(0, count) as expert:
        start, end = total.load(), total.load() + cursors[expert]
        cursors[expert] = start
        total.store(end)
        with b.loop(start, end, _LENGTHS[0]) as first:
            length = (end - first).min(_LENGTHS[0])
            kind = sum(((length <= most).to(I64, signed=False) for most in _LENGTHS[1:]), b.index(0))
            for word, value in enumerate((first, first + length, expert)):
                runs[kind][run_counts[kind] * RUN_WORDS + word] = value
            run_counts[kind] += 1
    with b.loop(0, pairs[0]) as pair:
        places[pair] = place = cursors[chosen[pair]]
        sources[place] = pair // used
        cursors[chosen[pair]] = place + 1


def combine(
    b: Builder,
    isa: Isa,
    used: int,
    *,
    item: Value,
    out: FloatRows,
    results: FloatRows,
    places: Integers,
    weights: Floats,
    width: Value,
) -> None:
    """Add to one token's row the weighted results of its experts."""
    terms = [(results[places[item * used + index]], weights[item * used + index]) for index in range(used)]
    with b.loop(0, width, isa.lanes) as column:
        total = b.constant(F32[isa.lanes], 0.0)
        for row, weight in terms:
            total = (row + column).load(isa.lanes).fma(weight, total)
        out[item][column] = (out[item] + column).load(isa.lanes) + total


class Routing:
    """The lists that `choose` and `sort` fill. All layers of one shape share them."""

    def __init__(self, tokens: int, count: int, used: int) -> None:
        self.pairs, self.pair_count = tokens * used, np.zeros(1, np.int64)
        self.chosen, self.places, self.sources = np.empty((3, self.pairs), np.int64)
        self.weights, self.ones = np.empty(self.pairs, np.float32), np.ones(count, np.float32)
        self.runs = np.empty((len(_LENGTHS), count + self.pairs // _LENGTHS[0], RUN_WORDS), np.int64)
        self.run_counts, self.cursors = np.zeros(len(_LENGTHS), np.int64), np.empty(count, np.int64)
        shortest = [length + 1 for length in (*_LENGTHS[1:], 0)]
        self.lengths = {at: min(most, tokens) for at, most in enumerate(_LENGTHS) if shortest[at] <= tokens}
        """By list, of those that can have any runs."""


def consult(
    plan: Planner,
    routing: Routing,
    out: Rows,
    x: Rows,
    norm: Norm,
    scores: Rows,
    experts: Experts,
    live: Count,
) -> Stages:
    kernel, lanes, count, used = plan.compiler.kernel, plan.compiler.isa.lanes, experts.count, experts.used
    ffn_width, pairs = experts.down.parts[0].columns, routing.pairs

    def forms(matrix: Matrix) -> list[Form]:
        return [plan.tile(part, length)[1] for part in matrix.parts for length in routing.lengths.values()]

    def multiply(inputs: dict[Form, Bytes], part: Part, arguments: Arguments) -> list[Call]:
        rows, calls = part.rows // count, []
        for at, length in routing.lengths.items():
            tile, form = plan.tile(part, length)
            shape = rows // lanes, part.format.byte_count(lanes * part.columns)
            panels = tiles.choose_expert_panels(tile, *shape, used, plan.threads)
            work = {"x": inputs[form], "rows": rows, "runs": routing.runs[at], "item_panels": panels}
            call = plan.multiply(
                part, tile, ceil_div(shape[0], panels), arguments | work | {"tokens": routing.pair_count}
            )
            calls.append(call._replace(times=routing.run_counts[at:]))
        return calls

    def copy(source: Bytes, target: Bytes) -> Call:
        arguments: Arguments = {
            "out": target,
            "x": source,
            "ids": routing.sources,
            "width": source.shape[1] // 4,
        }
        return Call(kernel(gather), 1, arguments, routing.pair_count)

    by_token = plan.inputs("input", forms(experts.gate_up), out.count, x.width)
    by_pair = plan.inputs("pair", by_token, pairs, x.width)
    narrowed = plan.inputs("pair", forms(experts.down), pairs, ffn_width)
    hidden = plan.scratch("experts", pairs, 4 * ffn_width).view(np.float32)
    results = plan.scratch("experts", pairs, 4 * out.width).view(np.float32)
    scales = experts.scales.memory if experts.scales else routing.ones
    lists: Arguments = vars(routing) | {
        "pairs": routing.pair_count,
        "count": count,
        "used": used,
        "tokens": live,
    }
    choosing: Arguments = lists | {"scores": scores.memory, "scales": scales}
    widening = Epilogue(experts.gate_up_bias, activation=experts.activation)
    combining: Arguments = lists | {"out": out.memory, "results": results, "width": out.width}
    return [
        [
            *plan.prepare(by_token, x, norm, live),
            Call(kernel(choose, used), ceil_div(out.count, TOKENS_PER_ITEM), choosing),
        ],
        [Call(kernel(sort), 1, lists)],
        [copy(by_token[form], by_pair[form]) for form in by_token],
        *over_parts(hidden, experts.gate_up, widening, False, partial(multiply, by_pair)),
        plan.prepare(narrowed, Rows(hidden, pairs, ffn_width, hidden.shape[1]), None, routing.pair_count),
        *over_parts(results, experts.down, Epilogue(experts.down_bias), False, partial(multiply, narrowed)),
        [Call(kernel(combine, used), 1, combining, live)],
    ]
