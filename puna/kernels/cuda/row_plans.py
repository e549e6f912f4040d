"""The launches of the kernels that are neither matmuls nor attention."""

from puna.kernels.cuda.device import Device, Kernel, Program
from puna.kernels.cuda.product import FEW_TOKENS, Routed
from puna.kernels.operands import Gate, Norm, Recurrence
from puna.kernels.rounding import ceil_div
from puna.kernels.step import StepShape

THREADS = 256
CHUNK_TOKENS = 32


def _kernel(device: Device, program: Program, name: str, rows: int, blocks: int, shared: int = 0) -> Kernel:
    """Between matmuls of few tokens, it takes as much room on every SM as they do, to keep them in step."""
    if rows <= FEW_TOKENS and blocks <= device.lockstep_blocks:
        blocks, shared = device.lockstep_blocks, max(shared, device.shared_budget(2))
    return Kernel(program, name, (blocks, 1, 1), THREADS, shared)


def plan_blend(
    device: Device, rows: int, width: int, norm: Norm | None, gate: Gate | None, add: bool
) -> Kernel:
    run = norm.weight.width if norm else 4 * THREADS
    team = 32 if run <= 512 else THREADS
    program = Program.of(
        "blend.cu",
        device,
        WIDTH=width,
        RUN=run,
        TEAM=team,
        NORM=("LAYER_NORM" if norm.bias else "RMS_NORM") if norm else "NO_NORM",
        ACTIVATION=gate.activation.upper() if gate else "IDENTITY",
        GATE=("GATE_A_ROW" if gate.values.width == 1 else "GATE_AN_ELEMENT") if gate else "NO_GATE",
        ADD=add,
    )
    return _kernel(device, program, "blend", rows, ceil_div(rows * ceil_div(width, run) * team, THREADS))


def plan_delta_net(device: Device, room: StepShape, net: Recurrence) -> tuple[Kernel, Kernel]:
    sizes = {"KEY": net.key_size, "VALUE": net.value_size, "CHUNK": CHUNK_TOKENS}
    program = Program.of(
        "delta_net.cu", device, KEY_HEADS=net.key_heads, VALUE_HEADS=net.value_heads, **sizes
    )
    convolvers = room.tokens * ceil_div(net.channels, 4 * THREADS)
    slabs = room.sequences * net.value_heads * net.value_size // 32
    shared = min(CHUNK_TOKENS, 1 if room.generating else room.tokens) * (2 * net.key_size + 36) * 4
    return (
        _kernel(device, program, "convolve", room.tokens, convolvers),
        _kernel(device, program, "recur", room.tokens, slabs, shared),
    )


def plan_grouping(device: Device, tokens: int, width: int, routed: Routed) -> tuple[Kernel, Kernel, Kernel]:
    """The two kernels before the experts' MMQ, and the one after."""
    program = Program.of("experts.cu", device, EXPERTS=routed.experts, USED=routed.used, TOKENS=routed.tile)
    return (
        Kernel(program, "route", (ceil_div(32 * tokens, THREADS), 1, 1), THREADS),
        Kernel(program, "group", (routed.experts, 1, 1), 1024),
        Kernel(program, "combine", (tokens, ceil_div(width, 4 * THREADS), 1), THREADS),
    )
