"""Qwen3.5 and 3.6: three layers in four are gated delta nets, and attention is gated."""

from dataclasses import replace

from puna.models.architectures.architecture import Architecture, Recurrence, Traits
from puna.models.architectures.family import Family
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    key_heads, heads = model.integer("ssm.group_count", low=1), model.integer("ssm.time_step_rank", low=1)
    key_size, width = model.integer("ssm.state_size"), model.integer("ssm.inner_size", low=1)
    if key_size not in (32, 64, 128) or width % (32 * heads) or heads % key_heads:
        raise model.error(
            f"a delta net with {key_heads} key heads of {key_size}, "
            f"and {heads} value heads of {width / heads:g}, is not supported"
        )
    model.integer("ssm.conv_kernel", low=4, high=4)
    net, blocks = Recurrence(key_heads, heads, key_size, width // heads), model.integer("block_count")
    period = model.integer("full_attention_interval", 4, low=1)
    recurrent = [(index + 1) % period for index in range(blocks)]
    if model.has("attention.recurrent_layers"):
        recurrent = model.integers("attention.recurrent_layers", blocks)
    layers = (
        replace(layer, mixer=net) if recurrent[i] else layer for i, layer in enumerate(architecture.layers)
    )
    return replace(architecture, layers=tuple(layers))


# Positions have several dimensions, but those of text are all equal, which makes this plain RoPE.
_TRAITS = Traits(halves=True, head_norms=True, gated_attention=True, ffn_norm="post_attention_norm")
FAMILIES = [
    Family("qwen35", _TRAITS, refine=refine),
    Family("qwen35moe", replace(_TRAITS, experts=True), refine=refine),
]
