"""Llama 2 and 3, Mistral and SmolLM2."""

from puna.kernels.operands import Attention
from puna.models.architectures import rotary
from puna.models.architectures.architecture import Architecture
from puna.models.source import ModelSource


def describe(source: ModelSource) -> Architecture:
    if experts := source.integer("llama.expert_count", 0):
        raise source.error(f"llama with experts is not supported (llama.expert_count is {experts})")
    width = source.integer("llama.embedding_length", low=1)
    heads = source.integer("llama.attention.head_count", low=1)
    kv_heads = source.integer("llama.attention.head_count_kv", heads, low=1)
    if heads % kv_heads:
        raise source.error(f"{heads} query heads cannot share {kv_heads} KV heads evenly")
    head_size = source.integer("llama.attention.key_length", width // heads)
    if head_size not in (*range(16, 256, 16), *range(256, 513, 32)):
        raise source.error(f"head size {head_size} is not a multiple of 16 up to 256, or of 32 up to 512")
    if source.integer("llama.attention.value_length", width // heads) != head_size:
        raise source.error("keys and values of different lengths are not supported")
    frequencies = rotary.frequencies(source, "llama", head_size)
    return Architecture(
        name="llama",
        layers=source.integer("llama.block_count", low=1),
        width=width,
        ffn_width=source.integer("llama.feed_forward_length", low=1),
        vocabulary=len(source.texts("tokenizer.ggml.tokens")),
        context=source.integer("llama.context_length", low=1),
        epsilon=source.number("llama.attention.layer_norm_rms_epsilon"),
        attention=Attention(heads, kv_heads, head_size, head_size**-0.5, frequencies),
        tied="output.weight" not in source.tensors,
        absorbed=frozenset([rotary.DIVISORS]),
    )
