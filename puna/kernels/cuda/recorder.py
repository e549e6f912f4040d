"""Turning the decoder's operations into launches, and those into a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise
from math import tau

import numpy as np

from puna.kernels.cuda import arguments
from puna.kernels.cuda.attention_plan import plan_attention
from puna.kernels.cuda.device import Kernel, Plan, Program
from puna.kernels.cuda.gpu import Argument, Array, Gpu, Launch, address
from puna.kernels.cuda.matmul_plan import (
    FEW_TOKENS,
    Ending,
    Finish,
    Product,
    Routed,
    choose_routing,
    plan_matmul,
)
from puna.kernels.cuda.matrix import DeviceMatrix, dequantize
from puna.kernels.cuda.row_plans import plan_blend, plan_delta_net, plan_grouping
from puna.kernels.cuda.sampler import DeviceSampled, sampling_kernel
from puna.kernels.draws import Sampled
from puna.kernels.operands import PLAIN, Attention, DeltaNet, Epilogue, Experts, Gate, Norm, Rows
from puna.kernels.step import Span, StepLayout, StepShape, pack


@cache
def _turns(frequencies: tuple[float, ...]) -> tuple[int, ...]:
    """Radians as 32-bit fractions of a circle."""
    return tuple(round(frequency / tau * 2**32) % 2**32 for frequency in frequencies)


@dataclass(frozen=True)
class CudaRecord:
    gpu: Gpu
    room: StepShape
    step: Array
    launches: Sequence[Launch]
    runs: Sequence[Callable[[], None]]
    kept: Sequence[object]
    """What the launches point to."""

    def replay(self, step: Sequence[Span], feed: Sampled | None = None) -> None:
        for _ in self.parts(step, feed):
            pass

    def parts(self, step: Sequence[Span], feed: Sampled | None = None) -> Iterator[None]:
        self.gpu.enter()
        self.gpu.upload(self.step, np.array(pack(step, self.room), np.int32))
        if feed is not None:
            assert isinstance(feed, DeviceSampled)
            self.gpu.copy(self.step, feed.on_device, 4 * feed.count)
        for run in self.runs:
            run()
            yield


class CudaRecorder:
    def __init__(self, gpu: Gpu, room: StepShape) -> None:
        self._gpu, self._device, self._room = gpu, gpu.device, room
        self._layout = StepLayout.of(room)
        self._step = gpu.empty((self._layout.size,), np.int32)
        self._step_arrays = arguments.Step(*(address(self._step) + 4 * start for start in self._layout[:-1]))
        self._selected = False
        self._pauses: list[int] = []
        self._launches: list[Launch] = []
        self._attention: arguments.Attention | None = None  # the latest, until it is told what to prefetch
        self._kept: list[object] = []
        self._constants: dict[tuple[tuple[float, ...], type], Array] = {}

    def embed(self, out: Rows, table: DeviceMatrix, by_position: bool = False) -> None:
        ids = self._step[self._layout.positions * by_position :]
        self._launches.append(dequantize(self._device, out, table, ids))

    def project(
        self, out: Rows, x: Rows, norm: Norm | None, matrix: DeviceMatrix, epilogue: Epilogue = PLAIN
    ) -> None:
        self._multiply(out, x, norm, matrix, epilogue)
        if (before := self._attention) is not None and norm and out.count <= FEW_TOKENS:
            units, self._attention = matrix.parts[0].units, None
            before.upcoming = address(units)
            before.upcoming_strips, before.upcoming_strip_bytes = units.shape

    def accumulate(self, out: Rows, x: Rows, matrix: DeviceMatrix, epilogue: Epilogue = PLAIN) -> None:
        self._multiply(out, x, None, matrix, epilogue, "ADD")

    def blend(
        self,
        out: Rows,
        x: Rows,
        norm: Norm | None = None,
        gate: Gate | None = None,
        add: bool = False,
        scale: float = 1,
    ) -> None:
        values = gate.values if gate else None
        blend = arguments.Blend(
            *self.pointers(out, x, values, *((norm.weight, norm.bias) if norm else (None, None))),
            *(out.count, out.stride, x.stride, values.stride if values else 0),
            *(norm.epsilon if norm else 0, scale),
        )
        self.add([plan_blend(self._device, out.count, out.width, norm, gate, add)], blend)

    def attend(
        self,
        out: Rows,
        qkv: Rows,
        attention: Attention,
        cache: Array,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        plan, row_tiles, splits, fused = plan_attention(self._device, self._room, attention, bool(head_norms))
        if head_norms and not fused:
            key_width = attention.kv_heads * attention.head_size * attention.appends
            for start, width, norm in zip((0, out.width), (out.width, key_width), head_norms, strict=True):
                if width:
                    self.blend(heads := qkv.columns(start, width), heads, norm)
        turns = self._constant(_turns(attention.frequencies), np.uint32)
        by_head = [self._constant(values, np.float32) for values in (attention.slopes, attention.sinks)]
        weights = [norm.weight for norm in head_norms] if head_norms else [None, None]
        self._attention = arguments.Attention(
            self._step_arrays,
            *self.pointers(qkv, out, cache, turns, *by_head, *weights),
            *self._meeting_place(plan),
            *(out.count, attention.kv_heads, qkv.stride, out.stride, row_tiles, splits),
            *(attention.sharpening_period, attention.scale, attention.softcap),
            *(attention.amplitude, attention.sharpening, *(norm.epsilon for norm in head_norms or ())),
        )
        self.add(plan.kernels, self._attention)

    def consult(self, out: Rows, x: Rows, norm: Norm, scores: Rows, experts: Experts) -> None:
        tokens, pairs, width = out.count, out.count * experts.used, experts.down.columns
        routed = choose_routing(self._device, tokens, experts.count, experts.used, x.width, width)
        down = Product(((experts.down.parts[0].format, 0),), width, tokens, False, "ADD", routed=routed)
        sizes = {"choices": 2 * pairs, "pairs": down.staged_rows, "tile experts": pairs, "tiles": 1}
        routing = arguments.Routing(
            *self.pointers(scores, experts.scales, self._step[self._layout.counts + 2 * self._selected :]),
            *self.pointers(*(self._gpu.scratch(name, 4 * size) for name, size in sizes.items())),
            scores.stride,
        )

        def by_pair(name: str, width: int, stride: int) -> Rows:
            return Rows(self._gpu.scratch(name, 4 * pairs * stride), tokens, width, stride)

        hidden = by_pair("hidden", width, down.segment)
        gating = Epilogue(experts.gate_up_bias, activation=experts.activation)
        route, group, combine = plan_grouping(self._device, tokens, out.width, routed)
        if routed.tile > 1:
            self.add([route, group], routing)
        self._multiply(hidden, x, norm, experts.gate_up, gating, None, routed, routing)
        if routed.tile == 1:
            by_token = Rows(hidden.memory, tokens, width, experts.used * hidden.stride)
            self._multiply(
                out, by_token, None, experts.down, Epilogue(experts.down_bias), "ADD", routed, routing
            )
        else:
            results = by_pair("results", out.width, out.width)
            self._multiply(
                results, hidden, None, experts.down, Epilogue(experts.down_bias), None, routed, routing
            )
            self.add([combine], routing, out.memory, out.stride, results.memory, out.width)

    def recur(self, out: Rows, qkv: Rows, rates: Rows, net: DeltaNet, states: Array) -> None:
        convolved = self._gpu.scratch("convolved", 4 * out.count * net.taps.width)
        delta_net = arguments.DeltaNet(
            self._step_arrays,
            *self.pointers(qkv, rates, net.taps, net.decay, net.step_bias, convolved, out, states),
            *(qkv.stride, rates.stride, net.taps.stride, out.stride),
        )
        self.add(plan_delta_net(self._device, self._room, net), delta_net)

    def select(self, out: Rows, x: Rows) -> None:
        self._selected = True
        kernel = Kernel(Program.of("select.cu", self._device), "select_rows", (out.count, 1, 1), 512)
        self.add(
            [kernel],
            out.memory,
            out.stride,
            x.memory,
            x.stride,
            x.width,
            self._step[self._layout.logit_rows :],
        )

    def pause(self) -> None:
        self._pauses.append(len(self._launches))

    def finish(self) -> CudaRecord:
        # Sampling follows, and is compiled beside the rest rather than while an answer is being timed.
        self._gpu.load({sampling_kernel(self._device, 1), *(launch.kernel for launch in self._launches)})
        cuts = pairwise([0, *self._pauses, len(self._launches)])
        runs = [self._gpu.capture(self._launches[start:end]) for start, end in cuts]
        return CudaRecord(self._gpu, self._room, self._step, self._launches, runs, self._kept)

    def add(self, kernels: Sequence[Kernel], *values: Argument) -> None:
        self._launches += [Launch(kernel, values) for kernel in kernels]

    def pointers(self, *things: Rows | Array | None) -> list[int]:
        """The record keeps these alive."""
        self._kept += things
        return [address(thing.memory if isinstance(thing, Rows) else thing) for thing in things]

    def _multiply(
        self,
        out: Rows,
        x: Rows,
        norm: Norm | None,
        matrix: DeviceMatrix,
        epilogue: Epilogue,
        ending: Ending | None = None,
        routed: Routed | None = None,
        routing: arguments.Routing | None = None,
    ) -> None:
        """One launch serves neighbouring parts that take their activations alike and end alike."""
        copies, bias = routed.count if routed else 1, epilogue.bias
        assert (out.width * copies, x.width) == (matrix.rows, matrix.columns) and out.count <= x.count
        apart = matrix.parts[-1].ending == "GATE_STORED"
        for (_, own_ending), group in groupby(
            matrix.parts, lambda part: (part.format.quantized, part.ending)
        ):
            parts = list(group)
            activation = epilogue.activation or ("identity" if own_ending == "STORE" else "silu")
            finish = Finish(
                "IDENTITY" if apart and own_ending == "STORE" else activation.upper(),
                1 + apart if bias else 0,
                epilogue.scale != 1,
                bool(epilogue.softcap),
            )
            shapes = tuple((part.format, len(part.units) // copies) for part in parts)
            product = Product(
                shapes, x.width, out.count, norm is not None, ending or own_ending, finish, routed
            )
            plan, shares, staged_bytes, _ = plan_matmul(self._device, product)
            c_parts, first_block = [], 0
            for part, (_, strips), share in zip(parts, shapes, shares, strict=True):
                units, to = self.pointers(part.units, out)
                first_bias = part.first_row + (own_ending == "GATE_STORED")
                c_parts.append(
                    arguments.Part(
                        units,
                        to + 4 * part.first_row,
                        strips * product.stacked,
                        first_bias,
                        first_block,
                        *share,
                    )
                )
                first_block += share.blocks
            # Rows of a tile that no pair fills are multiplied too.
            staged = self._gpu.scratch("staged", staged_bytes, zeros=True)
            factors = self._gpu.scratch("factors", 4 * product.staged_rows, zeros=True)
            matmul = arguments.Matmul(
                tuple(c_parts),
                routing or arguments.Routing(),
                *self.pointers(x, norm.weight if norm else None, bias, staged, factors),
                *self._meeting_place(plan),
                *(out.count, x.stride, out.stride, bias.width - 1 if bias else 0),
                *(norm.epsilon if norm else 0, epilogue.scale, epilogue.softcap),
            )
            self.add(plan.kernels, matmul)

    def _constant(self, values: tuple[float, ...], dtype: type) -> Array | None:
        if values and (key := (values, dtype)) not in self._constants:
            self._constants[key] = self._gpu.empty((len(values),), dtype)
            self._gpu.upload(self._constants[key], np.array(values, dtype))
        return self._constants.get((values, dtype))

    def _meeting_place(self, plan: Plan) -> list[int]:
        arrivals = self._gpu.scratch("arrivals", 4 * plan.arrivals, zeros=True)  # kernels leave them at zero
        return self.pointers(self._gpu.scratch("parked", plan.parked_bytes), arrivals)
