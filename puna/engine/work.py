"""The least memory traffic and arithmetic that steps call for, to set beside a device's limits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from puna.engine.model import Model
from puna.kernels.operands import Attention
from puna.kernels.step import PAGE_TOKENS, Span

_MIXER_INPUTS = ("attn_q", "attn_k", "attn_v", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_conv1d")


class Work(NamedTuple):
    bytes: int
    """Weights and cache, each read once a step; a recurrent state is written too."""
    flops: int
    """In matmuls, attention and recurrence. A multiply-add counts as two."""


def work_of(model: Model, steps: Iterable[Sequence[Span]]) -> Work:
    """Tokens are taken to choose their experts evenly and independently."""
    architecture = model.runner.architecture
    sizes, weights = _matrices(model)
    attentions = Counter(layer.mixer for layer in architecture.layers if isinstance(layer.mixer, Attention))
    state_bytes = sum(cache.bytes for cache in architecture.caches if cache.kind == "recurrent")
    state_flops = sum(  # k @ S, the outer product and q @ S
        6 * layer.mixer.key_size * layer.mixed_width
        for layer in architecture.layers
        if not isinstance(layer.mixer, Attention)
    )
    byte_count = flops = 0.0
    for step in steps:
        tokens, logits = sum(len(span.tokens) for span in step), sum(span.logits for span in step)
        for (late, share), size in sizes.items():
            rows = logits if late else tokens
            byte_count += size * (1 - (1 - share) ** rows)
            flops += 2 * weights[late, share] * share * rows
        byte_count += 2 * state_bytes * len(step)
        flops += state_flops * tokens
        for attention, layers in attentions.items():
            for span in step:
                end = span.start + len(span.tokens)
                window = attention.window or end
                keys = end - max(0, span.start - window + 1)
                pairs = _pairs(end, window) - _pairs(span.start, window)
                byte_count += layers * keys * attention.page_bytes / PAGE_TOKENS
                flops += layers * pairs * 4 * attention.heads * attention.head_size
    return Work(round(byte_count), round(flops))


def _pairs(length: int, window: int) -> int:
    """Of a query and a key that it sees, among the first `length` tokens."""
    short = min(length, window)
    return short * (short + 1) // 2 + (length - short) * window


def _matrices(model: Model) -> tuple[Counter[tuple[bool, float]], Counter[tuple[bool, float]]]:
    """Their bytes and their weights: by whether only logits need them, and by the share that a token uses."""
    architecture = model.runner.architecture
    sizes: Counter[tuple[bool, float]] = Counter()
    weights: Counter[tuple[bool, float]] = Counter()
    output = "token_embd.weight" if architecture.tied else "output.weight"
    for name, shape in architecture.tensor_shapes():
        if len(shape) < 2 or not name.endswith(".weight") or ("_embd" in name and name != output):
            continue
        late, share = name == output, 1.0
        if name.startswith("blk."):
            _, index, stem, _ = name.split(".")
            # After the last layer's attention, only the rows that need logits go on.
            late = int(index) == len(architecture.layers) - 1 and not stem.startswith(_MIXER_INPUTS)
            if stem.endswith("_exps") and (mixture := architecture.layers[int(index)].mixture):
                share = mixture.used / mixture.count
        sizes[late, share] += model.source.tensors[name].format.byte_count(prod(shape))
        weights[late, share] += prod(shape)
    return sizes, weights
