"""The launches of few_tokens.cu."""

from puna.kernels.cuda.device import KIB, Device, Kernel, Plan
from puna.kernels.cuda.product import FEW_TOKENS, Finish, Product
from puna.kernels.cuda.shares import MatmulPlan, Share, apportion
from puna.kernels.cuda.units import unit_bytes
from puna.kernels.rounding import ceil_div, round_up


def wants_handing(product: Product) -> bool:
    """One token is staged as quickly within the matmul. Slices that are handed over have no padding."""
    return 1 < product.tokens <= FEW_TOKENS and not product.routed and product.columns % 256 == 0


def can_hand_over(device: Device, product: Product) -> bool:
    """It must end plainly, and whole slices must share its rows out about as evenly as strips do."""
    [(_, strips), *others], granule = product.parts, product.slice_strips
    plain = product.ending in ("ADD", "GATE_PAIRS") and product.finish[1:] == Finish()[1:]
    most = ceil_div(strips // granule, device.sm_count)  # a block has lanes for eight slices
    even = most * granule <= 1.25 * ceil_div(strips, device.sm_count)
    return plain and even and most <= 8 and not (others or product.routed)


def plan_few_tokens(device: Device, product: Product, tokens: int) -> MatmulPlan:
    copies = product.tokens // tokens  # of the whole matmul: with experts, one for each token
    budget = device.shared_budget(2)
    rings = device.arch >= 90 and budget >= 64 * KIB  # then the other half of an SM is the next kernel's
    formats = [format for format, _ in product.parts]
    granules = [count * product.stacked // product.granule for _, count in product.parts]
    costs = [count * format.byte_count(256) for format, count in product.parts]

    grids = any(format.table and format.byte_count(256) < 128 for format in formats)
    warps = 16 if grids and tokens <= 2 else 8  # more of them hide the latency of looking up a grid
    if tokens > 2:  # applying the scales then counts, and some formats have twice as many
        costs = [cost * (4 if format.group == 16 else 3) for cost, format in zip(costs, formats, strict=True)]
    shares = apportion(device.sm_count * (1 if rings else 2) // copies, costs, granules, whole=True)
    # So that the sums leave room for the rest, a tall matrix takes several rounds of blocks.
    strip_bytes = tokens * 16 * 4
    most = (budget // 3 // strip_bytes - warps) // product.granule
    shares = [round_up(ceil_div(count, most), share) for share, count in zip(shares, granules, strict=True)]
    shared = (max(map(ceil_div, granules, shares)) * product.granule + warps) * strip_bytes
    shares = [share * copies for share in shares]
    shares[-1] += max(0, device.lockstep_blocks - sum(shares))

    # Every block staging the activations for itself saves a launch, until that takes longer than one.
    staged_bytes = product.slices_bytes(tokens, product.side_by_side * product.segment)
    room = min(budget - shared, budget * (0.8 if not rings else 0.4 if tokens <= 4 else 0.25))
    stager = "SELF" if staged_bytes <= room or product.routed else "STAGE_KERNEL"
    if product.handed:
        stager = "PREDECESSOR"
    shared += staged_bytes * (stager == "SELF")
    # Two strips at once need a ring that keeps fetching meanwhile.
    unit = max(map(unit_bytes, formats))
    pairs = rings and product.granule > 1 and shared + warps * (strip_bytes + 4 * unit + 128) <= budget
    shared += pairs * warps * strip_bytes
    ring_bytes = (budget - shared) // warps // 128 * 128
    ring_bytes *= rings and ring_bytes >= unit
    shared += warps * ring_bytes

    defines = {"WARPS": warps, "RING_BYTES": ring_bytes, "GRANULE": product.granule, "TOGETHER": 1 + pairs}
    program = product.program(
        "few_tokens.cu", device, tokens, STAGER=stager, STAGE_BLOCKS=product.stage_blocks, **defines
    )
    matmul = Kernel(program, "matmul", (sum(shares), 1, 1), warps * 32, shared)
    # To keep in step, staging takes as much room on every SM as a matmul does.
    stagers = max(tokens * product.stage_blocks, device.lockstep_blocks)
    stage = Kernel(program, "stage", (stagers, 1, 1), 256, shared * rings)
    plan = Plan((stage, matmul) if stager == "STAGE_KERNEL" else (matmul,), 0, 0)
    return MatmulPlan(plan, tuple(map(Share, shares)), staged_bytes)
