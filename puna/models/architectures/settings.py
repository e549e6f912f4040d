"""The GGUF keys that all families share, read as llama.cpp reads them."""

from puna.kernels.operands import Attention
from puna.models.architectures import rotary
from puna.models.architectures.architecture import Architecture, Layer, Mixture, Traits
from puna.models.source import ModelSource

MAX_LAYERS = 1024


def read_settings(model: ModelSource, traits: Traits, vocabulary: int) -> Architecture:
    """`model` has the family's name as its prefix."""
    blocks = model.integer("block_count", low=1, high=MAX_LAYERS)
    # The last blocks may predict further tokens, which only a drafter would use.
    count = blocks - model.integer("nextn_predict_layers", 0, high=blocks - 1)
    drafting = tuple(f"blk.{index}." for index in range(count, blocks))
    if not model.flag("attention.causal", True):
        raise model.error("a model whose attention is not causal gives embeddings, and cannot generate")
    width = model.integer("embedding_length", low=1)
    heads = model.integers("attention.head_count", blocks, low=1)
    kv_heads = model.integers("attention.head_count_kv", blocks, heads[0], low=1)
    mixture = _mixture(model) if traits.experts and model.integer("expert_count", 0) else None
    if mixture and not traits.post_norms:
        ffn_widths = model.integers("expert_shared_feed_forward_length", blocks, 0)
    else:
        ffn_widths = model.integers("feed_forward_length", blocks, low=1)

    kinds = list(zip(heads, kv_heads, _windows(model, traits, blocks), strict=True))[:count]
    attentions = {kind: _attention(model, traits, *kind) for kind in dict.fromkeys(kinds)}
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
        context=model.integer("context_length", low=1),
        epsilon=model.number(traits.epsilon_key),
        present=frozenset(model.tensors),
        absorbed=frozenset([*divisors, *(name for name in model.tensors if name.startswith(drafting))]),
        softcap=model.number("final_logit_softcapping", 0.0),
        rank=max((len(term.down) for term in model.adapters.values()), default=0),
    )


def _mixture(model: ModelSource) -> Mixture:
    count = model.integer("expert_count", high=512)
    key = "expert_feed_forward_length" if model.has("expert_feed_forward_length") else "feed_forward_length"
    if (width := model.integer(key, low=1)) % 16 or model.integer("embedding_length") % 16:
        raise model.error("experts whose widths are not multiples of 16 are not supported")
    return Mixture(count, model.integer("expert_used_count", low=1, high=min(count, 16)), width)


def _windows(model: ModelSource, traits: Traits, blocks: int) -> list[int]:
    """A file gives a flag for each layer, or a period."""
    if traits.window_period is None:
        return [0] * blocks
    window, key = model.integer("attention.sliding_window", 0), "attention.sliding_window_pattern"
    if model.is_list(key):
        return [window * bool(flag) for flag in model.integers(key, blocks)]
    period = model.integer(key, traits.window_period)
    return [window * (not period or index % period < period - 1) for index in range(blocks)]


def _attention(
    model: ModelSource, traits: Traits, heads: int, kv_heads: int, window: int
) -> tuple[Attention, int]:
    def key(name: str) -> str:
        return f"{name}_swa" if window and model.has(f"{name}_swa") else name

    if heads % kv_heads:
        raise model.error(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
    usual_size = model.integer("embedding_length") // heads
    size = model.integer(key("attention.key_length"), usual_size)
    if size not in (*range(16, 256, 16), *range(256, 513, 32)):
        raise model.error(f"head size {size} is not a multiple of 16 up to 256, or of 32 up to 512")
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
        scale=model.number("attention.scale", 0.0) or size**-0.5,
        frequencies=(*turning.tolist(), *[0.0] * ((size - rotated) // 2)),
        window=window,
        softcap=model.number("attn_logit_softcapping", 0.0),
        amplitude=amplitude,
    )
    return attention, rotated
