"""Matmuls and attention as the recorder notes them. Each is then fitted to its neighbours."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from math import tau

import numpy as np

from puna.kernels.cuda import arguments
from puna.kernels.cuda.attention_plan import AttentionPlan, plan_attention
from puna.kernels.cuda.device import Device
from puna.kernels.cuda.few_tokens_plan import can_hand_over, wants_handing
from puna.kernels.cuda.gpu import Array, Launch, address
from puna.kernels.cuda.holdings import Holdings
from puna.kernels.cuda.matmul_plan import plan_matmul
from puna.kernels.cuda.matrix import DeviceMatrix, Part
from puna.kernels.cuda.product import FEW_TOKENS, Finish, Product, Routed, SliceForm
from puna.kernels.operands import Attention, Epilogue, Norm, Rows
from puna.kernels.step import StepShape


@dataclass
class MatmulCall:
    product: Product
    parts: Sequence[Part]
    out: Rows
    x: Rows
    norm: Norm | None
    epilogue: Epilogue
    routing: arguments.Routing
    given: arguments.Handover | None = None
    next: arguments.Handover = field(default_factory=arguments.Handover)

    def hand_over(self, device: Device, form: SliceForm, handover: arguments.Handover) -> bool:
        whole = self.out.width * (1 + (self.product.ending == "GATE_PAIRS")) == self.product.parts[0][1] * 16
        if possible := whole and can_hand_over(device, self.product):
            self.product, self.next = self.product._replace(next_slices=form), handover
        return possible

    def launches(self, held: Holdings) -> list[Launch]:
        product, norm, bias = (
            self.product._replace(handed=self.given is not None),
            self.norm,
            self.epilogue.bias,
        )
        plan, shares, staged_bytes, _ = plan_matmul(held.gpu.device, product)
        parts, first_block = [], 0
        for part, (_, strips), share in zip(self.parts, product.parts, shares, strict=True):
            units, out = held.pointers(part.units, self.out)
            first_bias = part.first_row + (product.ending == "GATE_STORED")
            places = out + 4 * part.first_row, strips * product.stacked, first_bias, first_block
            parts.append(arguments.Part(units, *places, *share))
            first_block += share.blocks
        matmul = arguments.Matmul(
            *(tuple(parts), self.routing, self.next),
            *held.pointers(self.x, norm.weight if norm else None, bias),
            self.given.slices if self.given else held.scratch("staged", staged_bytes),
            self.given.squares if self.given else held.scratch("factors", 4 * product.staged_rows),
            *held.meeting_place(plan),
            *(self.out.count, self.x.stride, self.out.stride, bias.width - 1 if bias else 0),
            *(norm.epsilon if norm else 0, self.epilogue.scale, self.epilogue.softcap),
        )
        return [Launch(kernel, (matmul,)) for kernel in plan.kernels]


def matmul_calls(
    out: Rows,
    x: Rows,
    norm: Norm | None,
    matrix: DeviceMatrix,
    epilogue: Epilogue,
    add: bool = False,
    experts: tuple[Routed, arguments.Routing] | None = None,
) -> Iterator[MatmulCall]:
    """One serves neighbouring parts that take their activations alike and end alike."""
    routed, routing = experts or (None, arguments.Routing())
    copies, apart = routed.experts if routed else 1, matrix.parts[-1].ending == "GATE_STORED"
    assert (out.width * copies, x.width) == (matrix.rows, matrix.columns) and out.count <= x.count
    for (_, ending), group in groupby(matrix.parts, lambda part: (part.format.quantized, part.ending)):
        parts = list(group)
        activation = epilogue.activation or ("identity" if ending == "STORE" else "silu")
        finish = Finish(
            "IDENTITY" if apart and ending == "STORE" else activation.upper(),
            1 + apart if epilogue.bias else 0,
            epilogue.scale != 1,
            bool(epilogue.softcap),
        )
        shapes = tuple((part.format, len(part.units) // copies) for part in parts)
        product = Product(shapes, x.width, out.count, bool(norm), "ADD" if add else ending, finish, routed)
        yield MatmulCall(product, parts, out, x, norm, epilogue, routing)


@cache
def _turns(frequencies: tuple[float, ...]) -> tuple[int, ...]:
    """Radians as 32-bit fractions of a circle."""
    return tuple(round(frequency / tau * 2**32) % 2**32 for frequency in frequencies)


@dataclass
class AttentionCall:
    room: StepShape
    step: arguments.Step
    out: Rows
    qkv: Rows
    attention: Attention
    cache: Array
    head_norms: Sequence[Norm]
    next_slices: SliceForm = SliceForm.NONE
    next: arguments.Handover = field(default_factory=arguments.Handover)
    upcoming: Array | None = None
    """The weights that the idle blocks prefetch."""

    def plan(self, device: Device) -> AttentionPlan:
        return plan_attention(device, self.room, self.attention, bool(self.head_norms), self.next_slices)

    def hand_over(self, device: Device, form: SliceForm, handover: arguments.Handover) -> bool:
        if possible := self.plan(device).can_hand_over and not handover.norm:
            self.next_slices, self.next = form, handover
        return possible

    def launches(self, held: Holdings) -> list[Launch]:
        (plan, row_tiles, splits, *_), attention = self.plan(held.gpu.device), self.attention
        values = arguments.Attention(
            *(self.step, self.next, *held.pointers(self.qkv, self.out, self.cache)),
            held.constant(_turns(attention.frequencies), np.uint32),
            *(held.constant(by_head, np.float32) for by_head in (attention.slopes, attention.sinks)),
            *held.pointers(*(norm.weight for norm in self.head_norms)) or (0, 0),
            *held.meeting_place(plan),
            *(self.out.count, attention.kv_heads, self.qkv.stride, self.out.stride, row_tiles, splits),
            *(attention.sharpening_period, attention.scale, attention.softcap),
            *(attention.amplitude, attention.sharpening, *(norm.epsilon for norm in self.head_norms)),
        )
        if self.upcoming is not None:
            values.upcoming = address(self.upcoming)
            values.upcoming_strips, values.upcoming_strip_bytes = self.upcoming.shape
        return [Launch(kernel, (values,)) for kernel in plan.kernels]


Call = Launch | MatmulCall | AttentionCall


def lower(calls: Sequence[Call], held: Holdings) -> list[Launch]:
    """In a step of few tokens, a kernel stages for the matmul after it, and attention prefetches for one."""
    attention = None
    for index, (before, call) in enumerate(pairwise(calls)):
        attention = before if isinstance(before, AttentionCall) else attention
        if not isinstance(call, MatmulCall) or call.product.tokens > FEW_TOKENS:
            continue
        if attention and call.norm and not call.product.routed:
            attention.upcoming, attention = call.parts[0].units, None
        if not isinstance(before, Launch) and _same(before.out, call.x) and wants_handing(call.product):
            # Neighbours use different buffers, since a kernel writes one while it still reads the other.
            size = call.product.slices_bytes(call.x.count, call.x.width)
            buffers = (held.scratch(f"{name} {index % 2}", size) for name in ("slices", "squares"))
            handover = arguments.Handover(*buffers, *held.pointers(call.norm.weight if call.norm else None))
            if before.hand_over(held.gpu.device, call.product.slices_form, handover):
                call.given = handover
    return [each for call in calls for each in ([call] if isinstance(call, Launch) else call.launches(held))]


def _same(a: Rows, b: Rows) -> bool:
    return (address(a.memory), a.count, a.width) == (address(b.memory), b.count, b.width)
