"""Records the decoder's operations as a program for the pool, and replays it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from puna.kernels.backend import Attention, Norm, Rows, Sampled
from puna.kernels.cpu import activations, attention_plan, matmul, weights
from puna.kernels.cpu import attention as kernels
from puna.kernels.cpu.compiler import Argument, Compiler
from puna.kernels.cpu.matmul import Finish
from puna.kernels.cpu.memory import Allocator, Bytes, round_up
from puna.kernels.cpu.pool import Call, Pool, Program
from puna.kernels.cpu.weights import Matrix, Part
from puna.kernels.step import Span, StepLayout, StepShape, pack

_TILE_TOKENS = 12
"""A multiple of the tokens in every tile."""


class AttentionInputs:
    """What the attention layers of one geometry need to know about the step."""

    def __init__(self, attention: Attention, room: StepShape) -> None:
        self.share = attention.heads // attention.kv_heads
        self._turns_per_position = 1j * np.array(attention.frequencies)
        self.turns = np.empty((room.tokens, attention.head_size // 2), np.complex64)
        shape = attention_plan.most_tasks(room, self.share), len(attention_plan.Task._fields)
        self.tasks, self.merges = np.empty(shape, np.int64), np.empty(shape, np.int64)
        self.task_count, self.merge_count = np.zeros(1, np.int64), np.zeros(1, np.int64)

    def update(self, step: Sequence[Span], positions: NDArray[np.int64]) -> None:
        self.turns[: len(positions)] = np.exp(positions[:, None] * self._turns_per_position)
        tasks, merges = attention_plan.plan(step, self.share)
        self.task_count[0], self.merge_count[0] = len(tasks), len(merges)
        self.tasks[: len(tasks)] = tasks
        if merges:
            self.merges[: len(merges)] = merges


class CpuRecorder:
    """Both the recorder and, once finished, the record."""

    def __init__(
        self, compiler: Compiler, pool: Pool, allocator: Allocator, threads: int, room: StepShape
    ) -> None:
        self._compiler, self._pool, self._allocator = compiler, pool, allocator
        self._threads, self._room = threads, room
        self._layout = StepLayout.of(room)
        self._step = np.zeros(self._layout.size, np.int64)
        self._attention: dict[Attention, AttentionInputs] = {}
        self._live: dict[tuple[int, bool], NDArray[np.int64]] = {}
        self._selected: object = None
        self._stages: list[list[Call]] = []
        self._program = Program([])

    def _live_rows(self, out: Rows, x: Rows) -> NDArray[np.int64]:
        """Holds, at each replay, how many rows of `out` belong to the step."""
        return self._live.setdefault((out.count, x.memory is self._selected), np.zeros(1, np.int64))

    def embed(self, out: Rows, table: Matrix) -> None:
        [part] = table.parts
        kernel = self._compiler.kernel(weights.look_up, part.format, part.mapped)
        arguments = {"out": out.memory, "weights": part.data, "ids": self._step, "blocks": part.blocks}
        self._stages.append([Call(kernel, 1, arguments, self._live_rows(out, out))])

    def select(self, out: Rows, x: Rows) -> None:
        self._selected = out.memory
        ids = self._step[self._layout.logit_rows :]
        arguments = {"out": out.memory, "x": x.memory, "ids": ids, "width": out.width}
        self._stages.append(
            [Call(self._compiler.kernel(weights.gather), 1, arguments, self._live_rows(out, out))]
        )

    def project(self, out: Rows, x: Rows, norm: Norm, matrix: Matrix) -> None:
        self._matmul(out, x, norm, matrix, Finish.STORE)

    def accumulate(self, out: Rows, x: Rows, matrix: Matrix) -> None:
        self._matmul(out, x, None, matrix, Finish.ADD)

    def _matmul(self, out: Rows, x: Rows, norm: Norm | None, matrix: Matrix, finish: Finish) -> None:
        if not out.count:
            return
        live = self._live_rows(out, x)
        inputs: dict[bool, Bytes] = {}
        stage = []
        for quantized in {part.format.quantized for part in matrix.parts}:
            row_bytes = activations.prepared_bytes(x.width, quantized)
            purpose = "packets" if quantized else "floats"
            inputs[quantized] = self._allocator.scratch(purpose, round_up(out.count, _TILE_TOKENS), row_bytes)
            kernel = self._compiler.kernel(activations.prepare, quantized, norm.epsilon if norm else None)
            arguments = {"out": inputs[quantized], "x": x.memory, "width": x.width, "tokens": live}
            arguments["weight"] = norm.weight.memory if norm else 0
            stage.append(Call(kernel, -(-out.count // activations.TOKENS_PER_ITEM), arguments))
        self._stages.append(stage)

        def multiply(part: Part, first_row: int, finish: Finish) -> Call:
            target = out.memory[: out.count, first_row:]
            return self._multiply(target, inputs[part.format.quantized], part, live, finish)

        if matrix.gated:
            gate, up = matrix.parts
            self._stages += [[multiply(gate, 0, Finish.STORE)], [multiply(up, 0, Finish.GATE)]]
        else:
            parts = matrix.parts
            self._stages.append(
                [multiply(part, sum(p.rows for p in parts[:i]), finish) for i, part in enumerate(parts)]
            )

    def _multiply(self, out: Bytes, x: Bytes, part: Part, live: NDArray[np.int64], finish: Finish) -> Call:
        isa, tokens = self._compiler.isa, len(out)
        tile = matmul.choose_tile(isa, part.format, tokens)
        panels = -(-part.rows // isa.lanes)
        if tile.decoded_first:
            item_panels, item_tokens = tile.panels, round_up(min(tokens, 256), tile.tokens)
        else:
            item_panels = round_up(-(-panels // (2 * self._threads)), tile.panels)
            item_tokens = tokens
        arguments: dict[str, Argument] = {
            "out": out,
            "x": x,
            "weights": part.data,
            "scratch": self._allocator.scratch(
                "strips", self._threads, 8 * tile.panels * isa.lanes * part.columns
            ),
            "rows": part.rows,
            "blocks": part.blocks,
            "tokens": live,
            "item_panels": item_panels,
            "item_tokens": item_tokens,
            "finish": finish,
        }
        kernel = self._compiler.kernel(matmul.multiply, part.format, tile, part.mapped)
        return Call(kernel, -(-panels // item_panels) * -(-tokens // item_tokens), arguments)

    def attend(self, out: Rows, qkv: Rows, attention: Attention, cache: Bytes) -> None:
        if attention not in self._attention:
            self._attention[attention] = AttentionInputs(attention, self._room)
        inputs = self._attention[attention]
        heads = kernels.Heads(attention.kv_heads, inputs.share, attention.head_size)
        arguments: dict[str, Argument] = {
            "out": out.memory,
            "qkv": qkv.memory,
            "cache": cache[: cache.size // attention.page_bytes * attention.page_bytes].reshape(
                -1, attention.page_bytes
            ),
            "turns": inputs.turns,
            "tasks": inputs.tasks,
            "pages": self._step[self._layout.pages :],
            "scratch": self._allocator.scratch("states", self._threads, heads.block_bytes),
            "parts": self._allocator.scratch(
                "parts", attention_plan.MOST_PARTS * heads.kv_heads, heads.block_bytes
            ),
        }
        compile = self._compiler.kernel
        attend = compile(kernels.attend, heads, attention.scale, heads.tile_rows(self._room.generating))
        self._stages += [
            [Call(compile(kernels.append, heads), heads.kv_heads, arguments, inputs.task_count)],
            [Call(attend, heads.kv_heads, arguments, inputs.task_count)],
            [
                Call(
                    compile(kernels.merge, heads),
                    heads.kv_heads,
                    arguments | {"tasks": inputs.merges},
                    inputs.merge_count,
                )
            ],
        ]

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
        self._pool.run(self._program, stages_at_once=max(2, 1024 // max(1, tokens)))
