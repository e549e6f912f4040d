"""Records the decoder's operations as a program for the pool, and replays it."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from puna.kernels.cpu import matmul, tiles
from puna.kernels.cpu.activations import TOKENS_PER_ITEM, Form, prepare
from puna.kernels.cpu.attention import Features, Heads, append, attend, merge
from puna.kernels.cpu.attention_plan import MOST_PARTS, Task, most_tasks, plan
from puna.kernels.cpu.compiler import Argument, Compiler, Emitter
from puna.kernels.cpu.matmul import Finish
from puna.kernels.cpu.memory import Allocator, Bytes
from puna.kernels.cpu.pool import Call, Pool, Program
from puna.kernels.cpu.weights import Matrix, Part, gather, look_up
from puna.kernels.draws import Sampled
from puna.kernels.operands import Attention, Norm, Rows
from puna.kernels.rounding import ceil_div
from puna.kernels.step import Span, StepLayout, StepShape, pack

Count = NDArray[np.int64]
"""One number, which kernels read and each replay sets."""

_SPARE_ROWS = 32
"""The last tile of tokens reads past the live rows."""
_TOKEN_STAGES_AT_ONCE = 1024
"""Tokens times stages between two chances for Ctrl-C."""


class AttentionInputs:
    """What the attention layers of one geometry need to know about the step."""

    def __init__(self, attention: Attention, room: StepShape) -> None:
        share, types = attention.heads // attention.kv_heads, (attention.key_type, attention.value_type)
        self.heads = Heads(attention.kv_heads, share, attention.head_size, *types)
        self._window = attention.window
        self._frequencies = 1j * np.array(attention.frequencies)
        self.turns = np.empty((room.tokens, attention.head_size // 2), np.complex64)
        shape = most_tasks(room, self.heads.share), len(Task._fields)
        self.tasks, self.merges = np.empty(shape, np.int64), np.empty(shape, np.int64)
        self.task_count, self.merge_count = np.zeros(1, np.int64), np.zeros(1, np.int64)

    def update(self, step: Sequence[Span], positions: NDArray[np.int64]) -> None:
        self.turns[: len(positions)] = np.exp(positions[:, None] * self._frequencies)
        tasks, merges = plan(step, self.heads.share, self._window)
        self.task_count[0], self.merge_count[0] = len(tasks), len(merges)
        self.tasks[: len(tasks)] = tasks
        if merges:
            self.merges[: len(merges)] = merges


class CpuRecorder:
    """Both the recorder and, once finished, the record."""

    def __init__(self, compiler: Compiler, pool: Pool, allocator: Allocator, room: StepShape) -> None:
        self._compiler, self._pool, self._scratch, self._room = compiler, pool, allocator.scratch, room
        self._layout = StepLayout.of(room)
        self._step = np.zeros(self._layout.size, np.int64)
        self._attention: dict[Attention, AttentionInputs] = {}
        self._live: dict[tuple[int, bool], Count] = {}
        self._selected: list[object] = []
        self._stages: list[list[Call]] = []
        self._program = Program([])

    def _live_rows(self, out: Rows, x: Rows) -> Count:
        """How many rows of `out` belong to the step: its tokens, or its logit rows if `x` was selected."""
        selected = any(x.memory is memory for memory in self._selected)
        return self._live.setdefault((out.count, selected), np.zeros(1, np.int64))

    def _add(
        self, kernel: tuple[Emitter, *tuple[Hashable, ...]], items: int, times: Count, **arguments: Argument
    ) -> None:
        """A stage of one call."""
        self._stages.append([Call(self._compiler.kernel(*kernel), items, arguments, times)])

    def embed(self, out: Rows, table: Matrix) -> None:
        [part] = table.parts
        kernel, live = (look_up, part.format, part.mapped), self._live_rows(out, out)
        self._add(kernel, 1, live, out=out.memory, weights=part.data, ids=self._step, blocks=part.blocks)

    def select(self, out: Rows, x: Rows) -> None:
        self._selected.append(out.memory)
        ids = self._step[self._layout.logit_rows :]
        self._add((gather,), 1, self._live_rows(out, out), out=out.memory, x=x.memory, ids=ids, width=x.width)

    def project(self, out: Rows, x: Rows, norm: Norm, matrix: Matrix) -> None:
        self._matmul(out, x, norm, matrix, Finish.STORE)

    def accumulate(self, out: Rows, x: Rows, matrix: Matrix) -> None:
        self._matmul(out, x, None, matrix, Finish.ADD)

    def _matmul(self, out: Rows, x: Rows, norm: Norm | None, matrix: Matrix, finish: Finish) -> None:
        if not out.count:
            return
        live = self._live_rows(out, x)
        isa = self._compiler.isa
        forms = [tiles.choose_tile(isa, p.format, out.count).form(isa, p.format) for p in matrix.parts]
        inputs = {
            form: self._scratch(form.name, out.count + _SPARE_ROWS, form.row_bytes(x.width)) for form in forms
        }
        self._stages.append([self._prepare(form, inputs[form], x, norm, out.count, live) for form in inputs])

        def multiply(index: int, first_row: int, finish: Finish) -> Call:
            target = out.memory[: out.count, first_row:]
            return self._multiply(target, inputs[forms[index]], matrix.parts[index], live, finish)

        if matrix.gated:
            self._stages += [[multiply(0, 0, Finish.STORE)], [multiply(1, 0, Finish.GATE)]]
        else:
            rows = [part.rows for part in matrix.parts]
            self._stages.append([multiply(index, sum(rows[:index]), finish) for index in range(len(rows))])

    def _prepare(self, form: Form, out: Bytes, x: Rows, norm: Norm | None, tokens: int, live: Count) -> Call:
        kernel = self._compiler.kernel(prepare, form, norm.epsilon if norm else None)
        weight = norm.weight.memory if norm else 0
        arguments = {"out": out, "x": x.memory, "weight": weight, "width": x.width, "tokens": live}
        return Call(kernel, ceil_div(tokens, TOKENS_PER_ITEM), arguments)

    def _multiply(self, out: Bytes, x: Bytes, part: Part, live: Count, finish: Finish) -> Call:
        isa, threads = self._compiler.isa, self._pool.threads
        tile = tiles.choose_tile(isa, part.format, len(out))
        panels, panel_bytes = ceil_div(part.rows, isa.lanes), part.format.byte_count(isa.lanes * part.columns)
        items = tiles.choose_items(tile, panels, panel_bytes, len(out), x.shape[1], threads)
        arguments: dict[str, Argument] = {
            "out": out,
            "x": x,
            "weights": part.data,
            "scratch": self._scratch("strips", threads, matmul.scratch_bytes(isa, tile, part.columns)),
            "rows": part.rows,
            "blocks": part.blocks,
            "tokens": live,
            "item_panels": items.panels,
            "item_tokens": items.tokens,
            "finish": finish,
        }
        kernel = self._compiler.kernel(matmul.multiply, part.format, tile, part.mapped)
        return Call(kernel, items.total, arguments)

    def attend(self, out: Rows, qkv: Rows, attention: Attention, cache: Bytes) -> None:
        geometry = replace(attention, slopes=(), sinks=())
        if geometry not in self._attention:
            self._attention[geometry] = AttentionInputs(geometry, self._room)
        inputs = self._attention[geometry]
        heads, page_bytes = inputs.heads, attention.page_bytes
        shared: dict[str, Argument] = {
            "out": out.memory,
            "qkv": qkv.memory,
            "cache": cache[: cache.size // page_bytes * page_bytes].reshape(-1, page_bytes),
            "turns": inputs.turns,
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
        self._add((append, heads), heads.kv_heads, inputs.task_count, tasks=inputs.tasks, **shared)
        self._add(attending, heads.kv_heads, inputs.task_count, tasks=inputs.tasks, **shared)
        self._add((merge, heads), heads.kv_heads, inputs.merge_count, tasks=inputs.merges, **shared)

    def finish(self) -> "CpuRecorder":
        self._program = Program(self._stages)
        return self

    def replay(self, step: Sequence[Span], feed: Sampled | None = None) -> None:
        packed, layout = pack(step, self._room), self._layout
        if feed is not None:
            fed = feed.tokens()[: self._room.tokens]
            packed[: len(fed)] = [token or 0 for token in fed]
        self._step[: len(packed)] = packed
        tokens, _, logits = packed[layout.counts : layout.counts + 3]
        for (count, selected), live in self._live.items():
            live[0] = min(count, logits if selected else tokens)
        for inputs in self._attention.values():
            inputs.update(step, self._step[layout.positions : layout.positions + tokens])
        self._pool.run(self._program, stages_at_once=max(1, _TOKEN_STAGES_AT_ONCE // tokens))
