"""The GGUF keys that all families share, read as llama.cpp reads them."""

import numpy as np
from numpy.typing import NDArray

from puna.kernels.operands import Attention
from puna.models.architectures import rotary
from puna.models.architectures.architecture import Architecture, Layer, Mixture, Traits
from puna.models.source import ModelSource

# docs/limits.md sets these beside what real models need. Kernels count in 32 bits.
MAX_LAYERS = MAX_HEADS = 1024
MAX_WIDTH, MAX_FFN_WIDTH = 1 << 16, 1 << 18
MAX_VOCABULARY = 1 << 20
MAX_CONTEXT = 1 << 24


def read_settings(model: ModelSource, traits: Traits, vocabulary: int) -> Architecture:
    """`model` has the family's name as its prefix."""
    blocks = model.integer("block_count", low=1, high=MAX_LAYERS)
    # The last blocks may predict further tokens, which only a drafter would use.
    count = blocks - model.integer("nextn_predict_layers", 0, high=blocks - 1)
    drafting = tuple(f"blk.{index}." for index in range(count, blocks))
    if not model.flag("attention.causal", True):
        raise model.error("a model whose attention is not causal gives embeddings, and cannot generate")
    if vocabulary > MAX_VOCABULARY:
        raise model.error(f"the vocabulary has {vocabulary} tokens, and the limit is {MAX_VOCABULARY}")
    if not 0 <= (epsilon := model.number(traits.epsilon_key)) <= 1:
        raise model.error(f"{model.prefix}{traits.epsilon_key} should be from 0 to 1, not {epsilon:g}")
    [width] = widths(model, "embedding_length", 1, high=MAX_WIDTH)
    heads = model.integers("attention.head_count", blocks, low=1, high=MAX_HEADS)
    kv_heads = model.integers("attention.head_count_kv", blocks, heads[0], low=1)
    mixture = _mixture(model, width) if traits.experts and model.integer("expert_count", 0) else None
    if mixture and not traits.post_norms:
        ffn_widths = widths(model, "expert_shared_feed_forward_length", blocks, low=0)
    else:
        ffn_widths = widths(model, "feed_forward_length", blocks)

    kinds = list(zip(heads, kv_heads, _windows(model, traits, blocks), strict=True))[:count]
    attentions = {kind: _attention(model, traits, width, *kind) for kind in dict.fromkeys(kinds)}
    layers = []
    for index, kind in enumerate(kinds):
        attention, rotated = attentions[kind]
        layers.append(Layer(attention, ffn_widths[index], mixture, rotated, owner=index))
    divisors = [rotary.DIVISORS] if rotary.DIVISORS in model.tensors else [rotary.SHORT, rotary.LONG]
    return Architecture(
        name=model.prefix.removesuffix("."),
        traits=traits,
        layers=tuple(layers),
        width=width,
        vocabulary=vocabulary,
        context=model.integer("context_length", low=1, high=MAX_CONTEXT),
        epsilon=epsilon,
        present=frozenset(model.tensors),
        absorbed=frozenset([*divisors, *(name for name in model.tensors if name.startswith(drafting))]),
        softcap=model.factor("final_logit_softcapping", 0.0),
        rank=max((len(term.down) for term in model.adapters.values()), default=0),
    )


def widths(model: ModelSource, key: str, count: int, low: int = 1, high: int = MAX_FFN_WIDTH) -> list[int]:
    """Of activations, which kernels take four at a time. One that may be 0 may be absent."""
    values = model.integers(key, count, None if low else 0, low=low, high=high)
    if odd := [value for value in values if value % 4]:
        raise model.error(f"{model.prefix}{key} should be a multiple of 4, not {odd[0]}")
    return values


def all_but_every(period: int, count: int) -> NDArray[np.bool_]:
    """A flag for each layer, which is false for the last of each period."""
    return np.array([(index + 1) % period != 0 for index in range(count)])


def _mixture(model: ModelSource, outer_width: int) -> Mixture:
    count = model.integer("expert_count", high=1024)
    key = "expert_feed_forward_length" if model.has("expert_feed_forward_length") else "feed_forward_length"
    if (width := model.integer(key, low=1, high=MAX_WIDTH)) % 16 or outer_width % 16:
        raise model.error("experts whose widths are not multiples of 16 are not supported")
    return Mixture(count, model.integer("expert_used_count", low=1, high=min(count, 16)), width)


def _windows(model: ModelSource, traits: Traits, blocks: int) -> list[int]:
    """A file gives a flag for each layer, or a period."""
    if traits.window_period is None:
        return [0] * blocks
    window = model.integer("attention.sliding_window", 0, high=MAX_CONTEXT)
    key = "attention.sliding_window_pattern"
    if model.is_list(key):
        return [window if flag else 0 for flag in model.integers(key, blocks)]
    if period := model.integer(key, traits.window_period):
        return [window if flag else 0 for flag in all_but_every(period, blocks)]
    return [window] * blocks


def _attention(
    model: ModelSource, traits: Traits, width: int, heads: int, kv_heads: int, window: int
) -> tuple[Attention, int]:
    def key(name: str) -> str:
        return f"{name}_swa" if window and model.has(f"{name}_swa") else name

    if heads % kv_heads:
        raise model.error(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
    usual_size = width // heads
    size = model.integer(key("attention.key_length"), usual_size)
    if size not in (*range(16, 256, 16), *range(256, 513, 32)):
        raise model.error(f"head size {size} is not a multiple of 16 up to 256, or of 32 up to 512")
    if heads * size > MAX_WIDTH:
        raise model.error(f"{heads} heads of {size} are wider than the limit of {MAX_WIDTH}")
    if model.integer(key("attention.value_length"), usual_size) != size:
        raise model.error("keys and values of different lengths are not supported")
    rotated = 0 if traits.positions else model.integer(key("rope.dimension_count"), size, low=2, high=size)
    if rotated % 2:
        raise model.error(f"{model.prefix}rope.dimension_count should be even, not {rotated}")
    base = model.number(key("rope.freq_base"), 10000.0)
    turning, amplitude = rotary.rotation(model, rotated, base, scaled=not (window and traits.local_rotary))
    attention = Attention(
        heads,
        kv_heads,
        size,
        scale=model.factor("attention.scale", 0.0) or size**-0.5,
        frequencies=(*turning.tolist(), *[0.0] * ((size - rotated) // 2)),
        window=window,
        softcap=model.factor("attn_logit_softcapping", 0.0),
        amplitude=amplitude,
    )
    return attention, rotated
