"""Qwen3.5 and 3.6: three layers in four are gated delta nets, and attention is gated."""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from puna.kernels.formats import Tensor
from puna.kernels.operands import Recurrence
from puna.models.architectures.architecture import Architecture, Traits
from puna.models.architectures.config import layer_types
from puna.models.architectures.family import Draft, Family
from puna.models.architectures.rotary_config import rope_settings
from puna.models.architectures.settings import MAX_HEADS, MAX_WIDTH, all_but_every
from puna.models.rearranging import computed, reordered
from puna.models.source import ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    key_heads = model.integer("ssm.group_count", low=1, high=MAX_HEADS)
    heads = model.integer("ssm.time_step_rank", low=1, high=MAX_HEADS)
    key_size, width = model.integer("ssm.state_size"), model.integer("ssm.inner_size", low=1, high=MAX_WIDTH)
    if key_size not in (32, 64, 128) or width % (32 * heads) or heads % key_heads:
        raise model.error(
            f"a delta net with {key_heads} key heads of {key_size}, "
            f"and {heads} value heads of {width / heads:g}, is not supported"
        )
    model.integer("ssm.conv_kernel", low=4, high=4)
    net, blocks = Recurrence(key_heads, heads, key_size, width // heads), model.integer("block_count")
    period = model.integer("full_attention_interval", 4, low=1)
    recurrent = all_but_every(period, blocks).tolist()
    if model.has("attention.recurrent_layers"):
        recurrent = model.integers("attention.recurrent_layers", blocks)
    layers = (
        replace(layer, mixer=net) if recurrent[i] else layer for i, layer in enumerate(architecture.layers)
    )
    return replace(architecture, layers=tuple(layers))


def convert(draft: Draft) -> None:
    config = draft.config
    key_heads, heads, key_size, size = (
        config.integer(f"linear_{key}", low=1, high=1024)
        for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    )
    period, rope = config.integer("full_attention_interval", 4, low=1), rope_settings(config)
    sections = rope.numbers("mrope_section", 3) if rope.has("mrope_section") else [11, 11, 10]
    draft.metadata.update(
        {
            "ssm.conv_kernel": config.integer("linear_conv_kernel_dim", 4),
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": heads,
            "ssm.state_size": key_size,
            "ssm.inner_size": heads * size,
            "full_attention_interval": period,
            "attention.recurrent_layers": layer_types(config, "linear_attention", period),
            "rope.dimension_sections": np.clip([*sections, 0], 0, 256).astype(np.int32),
        }
    )

    def dealt(tensor: Tensor, run: int, start: int = 0, columns: bool = False) -> Tensor:
        """A checkpoint groups value heads by their key head. In a GGUF, head h has key head h % key_heads."""
        order = np.arange(heads // key_heads * key_heads * run).reshape(key_heads, -1, run).swapaxes(0, 1)
        return reordered(tensor, np.append(np.arange(start), start + order), columns)

    def squeezed(taps: Tensor) -> Tensor:
        """torch gives a convolution a second dimension, for the inputs of each channel."""
        return replace(taps, shape=taps.shape[:1] + taps.shape[2:]) if taps.shape[1:2] == (1,) else taps

    draft.change("ssm_conv1d.weight", squeezed)
    values_start = 2 * key_heads * key_size
    draft.change(("attn_qkv.weight", "ssm_conv1d.weight"), partial(dealt, run=size, start=values_start))
    draft.change("attn_gate.weight", partial(dealt, run=size))
    draft.change("ssm_out.weight", partial(dealt, run=size, columns=True))
    draft.change(("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"), partial(dealt, run=1))
    draft.change("ssm_a", partial(computed, change=lambda values: -np.exp(values)))
    draft.change("ffn_gate_inp_shexp.weight", lambda gate: replace(gate, shape=(prod(gate.shape),)))
    norms = ("attn_norm", "attention_norm", "q_norm", "k_norm", "output_norm")
    draft.add_one(tuple(f"{norm}.weight" for norm in norms))


# Positions have several dimensions, but those of text are all equal, which makes this plain RoPE.
_DENSE = Family(
    "qwen35",
    ("qwen3_5_text", "qwen3_5"),
    Traits(halves=True, head_norms=True, gated_attention=True, ffn_norm="post_attention_norm"),
    refine=refine,
    config={"head_dim": 256, "partial_rotary_factor": 0.25},
    names={
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    },
    convert=convert,
)
FAMILIES = [
    _DENSE,
    replace(
        _DENSE,
        name="qwen35moe",
        model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
        traits=replace(_DENSE.traits, experts=True),
    ),
]
