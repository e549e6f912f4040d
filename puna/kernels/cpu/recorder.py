"""Records the decoder's operations as a program for the pool, and replays it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from puna.kernels.cpu import delta_net
from puna.kernels.cpu.activations import TOKENS_PER_ITEM
from puna.kernels.cpu.attention import Features, Heads, append, attend, merge
from puna.kernels.cpu.attention_plan import MOST_PARTS, Task, most_tasks, plan
from puna.kernels.cpu.blend import Recipe, blend
from puna.kernels.cpu.compiler import Argument, Compiler, Emitter
from puna.kernels.cpu.experts import Routing, consult
from puna.kernels.cpu.matmul_plan import Arguments, Count, Planner, Stages
from puna.kernels.cpu.memory import Allocator
from puna.kernels.cpu.pool import Call, Pool, Program
from puna.kernels.cpu.weights import Matrix, gather, look_up
from puna.kernels.draws import Sampled
from puna.kernels.formats import Bytes
from puna.kernels.operands import PLAIN, Attention, DeltaNet, Epilogue, Experts, Gate, Norm, Rows
from puna.kernels.rounding import ceil_div
from puna.kernels.step import Span, StepLayout, StepShape, pack

_TOKEN_STAGES_AT_ONCE = 1024
"""Tokens times stages between two chances for Ctrl-C."""


class AttentionInputs:
    """What the attention layers of one geometry need to know about the step."""

    def __init__(self, attention: Attention, room: StepShape) -> None:
        share, types = attention.heads // attention.kv_heads, (attention.key_type, attention.value_type)
        self.heads = Heads(attention.kv_heads, share, attention.head_size, *types)
        self._attention = attention
        self._frequencies = 1j * np.array(attention.frequencies)
        self._amplitudes = np.where(self._frequencies, attention.amplitude, 1)
        self.key_turns = np.empty((room.tokens, attention.head_size // 2), np.complex64)
        self.query_turns = np.empty_like(self.key_turns) if attention.sharpening else self.key_turns
        shape = most_tasks(room, self.heads.share), len(Task._fields)
        self.tasks, self.merges = np.empty(shape, np.int64), np.empty(shape, np.int64)
        self.task_count, self.merge_count = np.zeros(1, np.int64), np.zeros(1, np.int64)

    def update(self, step: Sequence[Span], positions: NDArray[np.int64]) -> None:
        a, turns = self._attention, np.exp(positions[:, None] * self._frequencies) * self._amplitudes
        self.key_turns[: len(positions)] = turns
        if a.sharpening:
            factors = 1 + a.sharpening * np.log1p(positions[:, None] // a.sharpening_period)
            self.query_turns[: len(positions)] = turns * factors
        tasks, merges = plan(step, self.heads.share, a.window)
        self.task_count[0], self.merge_count[0] = len(tasks), len(merges)
        self.tasks[: len(tasks)] = tasks
        if merges:
            self.merges[: len(merges)] = merges


def _whole_rows(memory: Bytes, row_bytes: int) -> Bytes:
    return memory[: memory.size // row_bytes * row_bytes].reshape(-1, row_bytes)


class CpuRecorder:
    """Both the recorder and, once finished, the record."""

    def __init__(self, compiler: Compiler, pool: Pool, allocator: Allocator, room: StepShape) -> None:
        self._compiler, self._pool, self._scratch, self._room = compiler, pool, allocator.scratch, room
        self._layout = StepLayout.of(room)
        self._step = np.zeros(self._layout.size, np.int64)
        self._attention: dict[Attention, AttentionInputs] = {}
        self._planner, self._routing = Planner(compiler, allocator.scratch, pool.threads), lru_cache(Routing)
        self._live: dict[tuple[int, bool], Count] = {}
        self._ids: dict[tuple[int, int], NDArray[np.int64]] = {}
        """By where they start in the step, and the last row of their table."""
        self._spans = np.zeros((0, delta_net.SPAN_WORDS), np.int64)
        self._sequences = np.zeros(1, np.int64)
        self._selected = False
        self._stages: Stages = []
        self._programs: list[Program] = []

    def _live_rows(self, out: Rows) -> Count:
        """How many rows of `out` belong to the step: its tokens, or after a `select` its logit rows."""
        return self._live.setdefault((out.count, self._selected), np.zeros(1, np.int64))

    def _add(
        self,
        kernel: tuple[Emitter, *tuple[Hashable, ...]],
        items: int,
        times: Count,
        /,
        **arguments: Argument,
    ) -> None:
        """A stage of one call."""
        self._stages.append([Call(self._compiler.kernel(*kernel), items, arguments, times)])

    def embed(self, out: Rows, table: Matrix, by_position: bool = False) -> None:
        [part] = table.parts
        key = self._layout.positions if by_position else 0, part.rows - 1
        ids = self._ids.setdefault(key, np.zeros(self._room.tokens, np.int64))
        kernel, live = (look_up, part.format, part.mapped), self._live_rows(out)
        self._add(kernel, 1, live, out=out.memory, weights=part.data, ids=ids, blocks=part.blocks)

    def select(self, out: Rows, x: Rows) -> None:
        self._selected = True
        ids = self._step[self._layout.logit_rows :]
        self._add((gather,), 1, self._live_rows(out), out=out.memory, x=x.memory, ids=ids, width=x.width)

    def project(
        self, out: Rows, x: Rows, norm: Norm | None, matrix: Matrix, epilogue: Epilogue = PLAIN
    ) -> None:
        if out.count:
            self._stages += self._planner.dense(out, x, norm, matrix, epilogue, False, self._live_rows(out))

    def accumulate(self, out: Rows, x: Rows, matrix: Matrix, epilogue: Epilogue = PLAIN) -> None:
        if out.count:
            self._stages += self._planner.dense(out, x, None, matrix, epilogue, True, self._live_rows(out))

    def blend(
        self,
        out: Rows,
        x: Rows,
        norm: Norm | None = None,
        gate: Gate | None = None,
        add: bool = False,
        scale: float = 1,
    ) -> None:
        epsilon, weight, bias = (norm.epsilon, norm.weight, norm.bias) if norm else (None, x, None)
        activation, gates = (gate.activation, gate.values) if gate else (None, x)
        recipe = Recipe(epsilon, bias is not None, activation, gates.width == 1, add)
        arguments: Arguments = {
            "out": out.memory,
            "x": x.memory,
            "gates": gates.memory,
            "weight": weight.memory,
            "bias": bias.memory if bias else 0,
            "width": x.width,
            "group": weight.width,
            "scale": scale,
            "tokens": self._live_rows(out),
        }
        items = ceil_div(out.count, TOKENS_PER_ITEM)
        self._stages.append([Call(self._compiler.kernel(blend, recipe), items, arguments)])

    def consult(self, out: Rows, x: Rows, norm: Norm, scores: Rows, experts: Experts) -> None:
        if out.count:
            routing = self._routing(out.count, experts.count, experts.used)
            self._stages += consult(
                self._planner, routing, out, x, norm, scores, experts, self._live_rows(out)
            )

    def recur(self, out: Rows, qkv: Rows, rates: Rows, net: DeltaNet, states: Bytes) -> None:
        sizes = net.sizes
        if not len(self._spans):
            self._spans = np.zeros((self._room.sequences, delta_net.SPAN_WORDS), np.int64)
        arguments: Arguments = {
            "out": out.memory,
            "qkv": qkv.memory,
            "rates": rates.memory,
            "mixed": self._scratch("mixed", out.count, 4 * delta_net.mixed_floats(sizes)),
            "taps": net.taps.memory,
            "decay": net.decay.memory,
            "step_bias": net.step_bias.memory,
            "states": _whole_rows(states, sizes.state_bytes),
            "spans": self._spans,
            "owners": self._step[self._layout.owners :],
            "zeros": np.zeros(sizes.channels, np.float32),
            "tokens": self._live_rows(out),
        }
        kernel, blocks = self._compiler.kernel, ceil_div(out.count, TOKENS_PER_ITEM)
        # Whole rows are quicker to read, if there are enough to go round.
        arguments["item_heads"] = item_heads = sizes.key_heads if blocks >= 2 * self._pool.threads else 1
        convolving = Call(
            kernel(delta_net.convolve, sizes), blocks * sizes.key_heads // item_heads, arguments
        )
        recurring = Call(kernel(delta_net.recur, sizes), sizes.value_heads, arguments, self._sequences)
        remembering = Call(kernel(delta_net.remember, sizes), 1, arguments, self._sequences)
        self._stages += [[convolving], [recurring, remembering]]

    def attend(
        self,
        out: Rows,
        qkv: Rows,
        attention: Attention,
        cache: Bytes,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        if head_norms:
            queries = qkv.columns(0, attention.heads * attention.head_size)
            self.blend(queries, queries, head_norms[0])
            if attention.appends:
                keys = qkv.columns(queries.width, attention.kv_heads * attention.head_size)
                self.blend(keys, keys, head_norms[1])
                self._stages[-2:] = [self._stages[-2] + self._stages[-1]]
        geometry = replace(attention, slopes=(), sinks=(), appends=True)
        if geometry not in self._attention:
            self._attention[geometry] = AttentionInputs(geometry, self._room)
        inputs = self._attention[geometry]
        heads = inputs.heads
        shared: Arguments = {
            "out": out.memory,
            "qkv": qkv.memory,
            "cache": _whole_rows(cache, attention.page_bytes),
            "pages": self._step[self._layout.pages :],
            "scratch": self._scratch("states", self._pool.threads, heads.block_bytes),
            "parts": self._scratch("parts", MOST_PARTS * heads.kv_heads, heads.block_bytes),
            "slopes": np.array(attention.slopes, np.float32),
            "sinks": np.array(attention.sinks, np.float32),
        }
        features = Features(
            attention.window, attention.softcap, bool(attention.slopes), bool(attention.sinks)
        )
        attending = attend, heads, attention.scale, heads.tile_rows(self._room.generating), features
        items = heads.kv_heads, inputs.task_count
        if attention.appends:
            self._add((append, heads), *items, tasks=inputs.tasks, turns=inputs.key_turns, **shared)
        self._add(attending, *items, tasks=inputs.tasks, turns=inputs.query_turns, **shared)
        self._add((merge, heads), heads.kv_heads, inputs.merge_count, tasks=inputs.merges, **shared)

    def pause(self) -> None:
        """End a part of the record, so that another device can work before the next."""
        self._programs.append(Program(self._stages))
        self._stages = []

    def finish(self) -> "CpuRecorder":
        self.pause()
        return self

    def replay(self, step: Sequence[Span], feed: Sampled | None = None) -> None:
        for _ in self.parts(step, feed):
            pass

    def parts(self, step: Sequence[Span], feed: Sampled | None = None) -> Iterator[None]:
        """A replay that yields after each part."""
        packed, layout = pack(step, self._room), self._layout
        if feed is not None:
            fed = feed.tokens()[: self._room.tokens]
            packed[: len(fed)] = [token or 0 for token in fed]
        self._step[: len(packed)] = packed
        tokens, _, logits = packed[layout.counts : layout.counts + 3]
        for (count, selected), live in self._live.items():
            live[0] = min(count, logits if selected else tokens)
        for (start, last), ids in self._ids.items():
            np.minimum(self._step[start : start + len(ids)], last, out=ids)
        if len(self._spans):
            self._sequences[0], self._spans[: len(step)] = len(step), delta_net.spans_of(step)
        for inputs in self._attention.values():
            inputs.update(step, self._step[layout.positions : layout.positions + tokens])
        for program in self._programs:
            self._pool.run(program, stages_at_once=max(1, _TOKEN_STAGES_AT_ONCE // tokens))
            yield
