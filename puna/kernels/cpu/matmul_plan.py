"""The calls that make up a matmul: one to prepare each form of the input, and one for each part."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from puna.kernels.cpu import matmul, tiles
from puna.kernels.cpu.activations import TOKENS_PER_ITEM, Form, prepare
from puna.kernels.cpu.compiler import Argument, Compiler
from puna.kernels.cpu.matmul import Finish
from puna.kernels.cpu.pool import Call
from puna.kernels.cpu.tiles import Tile
from puna.kernels.cpu.weights import Matrix, Part
from puna.kernels.formats import Bytes
from puna.kernels.operands import Activation, Epilogue, Norm, Rows
from puna.kernels.rounding import ceil_div

Count = NDArray[np.int64]
"""One number, which kernels read and which changes from step to step."""
Stages = list[list[Call]]
Arguments = dict[str, Argument]
Multiply = Callable[[Part, Arguments], list[Call]]
"""The calls for one part, given where its results go and how."""

_SPARE_ROWS = 32
"""The last tile of tokens reads past the live rows."""


def over_parts(
    out: NDArray[Any], matrix: Matrix, epilogue: Epilogue, add: bool, multiply: Multiply
) -> Stages:
    activation = get_args(Activation).index(epilogue.activation or "silu")
    shared: Arguments = {"scale": epilogue.scale, "softcap": epilogue.softcap, "activation": activation}
    shared["bias_step"] = 0 if epilogue.bias is None else 2 if matrix.gated else 1

    def calls(index: int, column: int, first_bias: int, finish: Finish) -> list[Call]:
        bias = epilogue.bias.memory[0, first_bias:] if epilogue.bias else 0
        return multiply(
            matrix.parts[index], shared | {"out": out[:, column:], "bias": bias, "finish": finish}
        )

    if matrix.gated:
        return [calls(0, 0, 0, Finish.STORE), calls(1, 0, 1, Finish.GATE)]
    plain = Finish.ADD if add else Finish.STORE
    finish = Finish.ACTIVATE if epilogue.activation else Finish.CAP if epilogue.softcap else plain
    starts = [sum(part.rows for part in matrix.parts[:index]) for index in range(len(matrix.parts))]
    return [[call for index, start in enumerate(starts) for call in calls(index, start, start, finish)]]


@dataclass(frozen=True)
class Planner:
    compiler: Compiler
    scratch: Callable[[str, int, int], Bytes]
    threads: int

    def tile(self, part: Part, tokens: int) -> tuple[Tile, Form]:
        tile = tiles.choose_tile(self.compiler.isa, part.format, tokens)
        return tile, tile.form(self.compiler.isa, part.format)

    def inputs(self, purpose: str, forms: Iterable[Form], count: int, width: int) -> dict[Form, Bytes]:
        return {
            f: self.scratch(f"{purpose} {f.name}", count + _SPARE_ROWS, f.row_bytes(width)) for f in forms
        }

    def prepare(self, inputs: dict[Form, Bytes], x: Rows, norm: Norm | None, live: Count) -> list[Call]:
        weight, epsilon = (norm.weight.memory, norm.epsilon) if norm else (0, None)
        shared = {"x": x.memory, "weight": weight, "width": x.width, "tokens": live}
        items = ceil_div(x.count, TOKENS_PER_ITEM)
        return [
            Call(self.compiler.kernel(prepare, form, epsilon), items, shared | {"out": out})
            for form, out in inputs.items()
        ]

    def multiply(self, part: Part, tile: Tile, items: int, arguments: Arguments) -> Call:
        strips = self.scratch("strips", self.threads, matmul.scratch_bytes(self.compiler.isa, part.columns))
        kernel = self.compiler.kernel(matmul.multiply, part.format, tile, part.mapped)
        return Call(
            kernel, items, arguments | {"weights": part.data, "scratch": strips, "blocks": part.blocks}
        )

    def dense(
        self,
        out: Rows,
        x: Rows,
        norm: Norm | None,
        matrix: Matrix,
        epilogue: Epilogue,
        add: bool,
        live: Count,
    ) -> Stages:
        lanes = self.compiler.isa.lanes
        inputs = self.inputs("input", [self.tile(p, out.count)[1] for p in matrix.parts], out.count, x.width)

        def multiply(part: Part, arguments: Arguments) -> list[Call]:
            tile, form = self.tile(part, out.count)
            panels, panel_bytes = ceil_div(part.rows, lanes), part.format.byte_count(lanes * part.columns)
            items = tiles.choose_items(
                tile, panels, panel_bytes, out.count, inputs[form].shape[1], self.threads
            )
            runs = np.array(
                [(at, at + items.tokens, 0) for at in range(0, out.count, items.tokens)], np.int64
            )
            work: Arguments = {
                "x": inputs[form],
                "rows": part.rows,
                "runs": runs,
                "tokens": live,
                "item_panels": items.panels,
            }
            return [self.multiply(part, tile, items.total, arguments | work)]

        preparing = self.prepare(inputs, x.first(min(x.count, out.count)), norm, live)
        return [preparing, *over_parts(out.memory, matrix, epilogue, add, multiply)]
