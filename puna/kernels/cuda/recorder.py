"""Turning the decoder's operations into launches, and those into a graph."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from puna.kernels.cuda import arguments
from puna.kernels.cuda.calls import AttentionCall, Call, lower, matmul_calls
from puna.kernels.cuda.device import Kernel, Program
from puna.kernels.cuda.gpu import Argument, Array, Gpu, Launch, address
from puna.kernels.cuda.holdings import Holdings
from puna.kernels.cuda.matmul_plan import choose_routing
from puna.kernels.cuda.matrix import DeviceMatrix, dequantize
from puna.kernels.cuda.product import Product
from puna.kernels.cuda.row_plans import plan_blend, plan_delta_net, plan_grouping
from puna.kernels.cuda.sampler import DeviceSampled, sampling_kernel
from puna.kernels.draws import Sampled
from puna.kernels.operands import PLAIN, Attention, DeltaNet, Epilogue, Experts, Gate, Norm, Rows
from puna.kernels.step import Span, StepLayout, StepShape, pack


@dataclass(frozen=True)
class CudaRecord:
    gpu: Gpu
    room: StepShape
    step: Array
    launches: Sequence[Launch]
    runs: Sequence[Callable[[], None]]
    held: Holdings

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
    def __init__(self, gpu: Gpu, room: StepShape, flush_weights: Callable[[], None]) -> None:
        self._gpu, self._device, self._room = gpu, gpu.device, room
        self._flush_weights = flush_weights
        self._layout = StepLayout.of(room)
        self._step = gpu.empty((self._layout.size,), np.int32)
        self._step_arrays = arguments.Step(*(address(self._step) + 4 * start for start in self._layout[:-1]))
        self._selected = False
        self._parts: list[list[Call]] = [[]]
        self.held = Holdings(gpu)

    def embed(self, out: Rows, table: DeviceMatrix, by_position: bool = False) -> None:
        ids = self._step[self._layout.positions * by_position :]
        self._parts[-1].append(dequantize(self._device, out, table, ids))

    def project(
        self, out: Rows, x: Rows, norm: Norm | None, matrix: DeviceMatrix, epilogue: Epilogue = PLAIN
    ) -> None:
        self._parts[-1] += matmul_calls(out, x, norm, matrix, epilogue)

    def accumulate(self, out: Rows, x: Rows, matrix: DeviceMatrix, epilogue: Epilogue = PLAIN) -> None:
        self._parts[-1] += matmul_calls(out, x, None, matrix, epilogue, add=True)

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
            *self.held.pointers(out, x, values, *((norm.weight, norm.bias) if norm else (None, None))),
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
        call = AttentionCall(self._room, self._step_arrays, out, qkv, attention, cache, head_norms or ())
        if head_norms and not call.plan(self._device).norms_heads:
            key_width = attention.kv_heads * attention.head_size * attention.appends
            for start, width, norm in zip((0, out.width), (out.width, key_width), head_norms, strict=True):
                if width:
                    self.blend(heads := qkv.columns(start, width), heads, norm)
        self._parts[-1].append(call)

    def consult(self, out: Rows, x: Rows, norm: Norm, scores: Rows, experts: Experts) -> None:
        tokens, pairs, width = out.count, out.count * experts.used, experts.down.columns
        routed = choose_routing(self._device, tokens, experts.count, experts.used, x.width, width)
        down = Product(((experts.down.parts[0].format, 0),), width, tokens, False, "ADD", routed=routed)
        sizes = {"choices": 2 * pairs, "pairs": down.staged_rows, "tile experts": pairs, "tiles": 1}
        routing = arguments.Routing(
            *self.held.pointers(
                scores, experts.scales, self._step[self._layout.counts + 2 * self._selected :]
            ),
            *(self.held.scratch(name, 4 * size) for name, size in sizes.items()),
            scores.stride,
        )

        def by_pair(name: str, width: int, stride: int) -> Rows:
            return Rows(self._gpu.scratch(name, 4 * pairs * stride), tokens, width, stride)

        hidden = by_pair("hidden", width, down.segment)
        gating = Epilogue(experts.gate_up_bias, activation=experts.activation)
        biasing, spread = Epilogue(experts.down_bias), (routed, routing)
        route, group, combine = plan_grouping(self._device, tokens, out.width, routed)
        if routed.tile > 1:
            self.add([route, group], routing)
        self._parts[-1] += matmul_calls(hidden, x, norm, experts.gate_up, gating, False, spread)
        if routed.tile == 1:
            by_token = Rows(hidden.memory, tokens, width, experts.used * hidden.stride)
            self._parts[-1] += matmul_calls(out, by_token, None, experts.down, biasing, True, spread)
        else:
            results = by_pair("results", out.width, out.width)
            self._parts[-1] += matmul_calls(results, hidden, None, experts.down, biasing, False, spread)
            self.add([combine], routing, out.memory, out.stride, results.memory, out.width)

    def recur(self, out: Rows, qkv: Rows, rates: Rows, net: DeltaNet, states: Array) -> None:
        convolved = self._gpu.scratch("convolved", 4 * out.count * net.taps.width)
        delta_net = arguments.DeltaNet(
            self._step_arrays,
            *self.held.pointers(qkv, rates, net.taps, net.decay, net.step_bias, convolved, out, states),
            *(qkv.stride, rates.stride, net.taps.stride, out.stride),
        )
        self.add(plan_delta_net(self._device, self._room, net.sizes), delta_net)

    def select(self, out: Rows, x: Rows) -> None:
        self._selected = True
        kernel = Kernel(Program.of("select.cu", self._device), "select_rows", (out.count, 1, 1), 512)
        rows = self._step[self._layout.logit_rows :]
        self.add([kernel], out.memory, out.stride, x.memory, x.stride, x.width, rows)

    def add(self, kernels: Sequence[Kernel], *values: Argument) -> None:
        self._parts[-1] += [Launch(kernel, values) for kernel in kernels]

    def pause(self) -> None:
        self._parts.append([])

    def finish(self) -> CudaRecord:
        self._flush_weights()
        parts = [lower(calls, self.held) for calls in self._parts]
        launches = [launch for part in parts for launch in part]
        # Sampling follows, and is compiled beside the rest rather than while an answer is being timed.
        self._gpu.load({sampling_kernel(self._device, 1), *(launch.kernel for launch in launches)})
        runs = [self._gpu.capture(part) for part in parts]
        return CudaRecord(self._gpu, self._room, self._step, launches, runs, self.held)
