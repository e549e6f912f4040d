"""The least memory traffic and arithmetic that steps call for, to set beside a device's limits."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from puna.engine.model import Model
from puna.kernels.step import PAGE_TOKENS, Span


class Work(NamedTuple):
    bytes: int
    """Weights and cache, each read once a step."""
    flops: int
    """In matmuls and attention. A multiply-add counts as two."""


def work_of(model: Model, steps: Iterable[Sequence[Span]]) -> Work:
    architecture, tensors = model.runner.architecture, model.source.tensors

    def total(names: set[str]) -> Work:
        return Work(
            sum(tensors[n].data.nbytes for n in names), 2 * sum(prod(tensors[n].shape) for n in names)
        )

    # After the last layer's attention, only the rows that need logits go on.
    last = f"blk.{len(architecture.layers) - 1}"
    late = {f"{last}.{name}.weight" for name in ("attn_output", "ffn_gate", "ffn_up", "ffn_down")}
    matrices = {name for name, tensor in tensors.items() if name.startswith("blk.") and len(tensor.shape) > 1}
    body = total(matrices - late)
    head = total(late | {"token_embd.weight" if architecture.tied else "output.weight"})
    position_bytes = sum(cache.bytes for cache in architecture.caches) // PAGE_TOKENS
    pair_flops = 4 * sum(layer.mixed_width for layer in architecture.layers)  # a query, a key and a value

    byte_count = flops = 0
    for step in steps:
        byte_count += body.bytes + head.bytes * any(span.logits for span in step)
        for span in step:
            count = len(span.tokens)
            pairs = count * span.start + count * (count + 1) // 2
            byte_count += (span.start + count) * position_bytes
            flops += count * body.flops + span.logits * head.flops + pairs * pair_flops
    return Work(byte_count, flops)
