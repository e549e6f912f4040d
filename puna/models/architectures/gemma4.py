"""Gemma 4: shared caches, an embedding for each layer, and experts beside the dense block."""

from dataclasses import replace

import numpy as np

from puna.kernels.operands import Attention
from puna.models.architectures.architecture import Architecture
from puna.models.architectures.config import layer_types
from puna.models.architectures.family import Draft, Family, unconvertible
from puna.models.architectures.gemma import GEMMA3
from puna.models.architectures.rotary_config import rope_metadata
from puna.models.architectures.settings import MAX_FFN_WIDTH, widths
from puna.models.source import Fields, ModelSource


def refine(model: ModelSource, architecture: Architecture) -> Architecture:
    """Each of the last layers reads the cache of the latest layer of its kind that has one."""
    layers, unused = list(architecture.layers), set(architecture.absorbed)
    owners = len(layers) - model.integer("attention.shared_kv_layers", 0, high=len(layers) - 1)
    latest = {layer.mixer: index for index, layer in enumerate(layers[:owners])}
    for index, layer in enumerate(layers[owners:], owners):
        if not isinstance(layer.mixer, Attention) or layer.mixer not in latest:
            raise model.error(f"layer {index} shares a cache, but no earlier layer has one like it")
        layers[index] = replace(layer, mixer=replace(layer.mixer, appends=False), owner=latest[layer.mixer])
        unused |= {f"blk.{index}.attn_{part}.weight" for part in ("k", "v", "k_norm")}
    [input_width] = widths(model, "embedding_length_per_layer_input", 1, 0, MAX_FFN_WIDTH // len(layers))
    return replace(
        architecture,
        layers=tuple(layers),
        absorbed=frozenset(unused),
        embedding_scale=architecture.width**0.5,
        input_width=input_width,
    )


def convert(draft: Draft) -> None:
    config, metadata = draft.config, draft.metadata
    if config.metadata.get("use_bidirectional_attention") == "all":
        raise unconvertible(config, "use_bidirectional_attention")
    windowed = layer_types(config, "sliding_attention", 6)
    windowed[-1] = False
    size, kv_heads = config.integer("head_dim"), config.integer("num_key_value_heads")
    full_size, full_kv_heads = _full_heads(config, len(windowed) - 1)
    shared = config.integer("num_kv_shared_layers", 0)
    ffn_widths = np.full(len(windowed), config.integer("intermediate_size"))
    if config.flag("use_double_wide_mlp", False) and shared:
        ffn_widths[-shared:] *= 2
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: full_size, f"{key}_swa": size}
    metadata |= {
        "attention.sliding_window": config.integer("sliding_window", low=1),
        "attention.sliding_window_pattern": windowed,
        "attention.head_count_kv": np.where(windowed, kv_heads, full_kv_heads).astype(np.int32),
        "attention.shared_kv_layers": shared,
        "feed_forward_length": ffn_widths.astype(np.int32),
        "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", 0),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0.0),
    }
    draft.tensors.update(rope_metadata(config, full_size)[1])  # the divisors are for the larger heads


def _full_heads(config: Fields, layer: int) -> tuple[int, int]:
    """The size and the number of the KV heads in a layer with no window."""
    size, count = config.integer("head_dim"), config.integer("num_key_value_heads")
    if not config.has("per_layer_config"):
        if config.flag("attention_k_eq_v", False):
            count = config.integer("num_global_key_value_heads", count)
        return config.integer("global_head_dim", 512, low=2, high=512), count
    layers = config.section("per_layer_config")
    own = layers.section(next((key for key in layers.metadata if key.lstrip("0") == str(layer)), "0"))
    return own.integer("head_dim", size, low=2, high=512), own.integer("num_key_value_heads", count)


FAMILIES = [
    Family(
        "gemma4",
        ("gemma4_text", "gemma4", "gemma4_unified_text", "gemma4_unified"),
        replace(GEMMA3.traits, value_norm=True, experts=True, fused=("ffn_gate_up_exps",)),
        {"rope.freq_base_swa": 10000.0, "attention.scale": 1.0, "final_logit_softcapping": 30.0},
        refine,
        config={
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
            },
        },
        aliases={"num_experts_per_tok": "top_k_experts", "moe_intermediate_size": "expert_intermediate_size"},
        fixed={"hidden_activation": "gelu_pytorch_tanh"},
        names={
            **GEMMA3.names,
            "embed_tokens_per_layer": "per_layer_token_embd",
            "per_layer_model_projection": "per_layer_model_proj",
            "per_layer_projection_norm": "per_layer_proj_norm",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "layer_scalar": "layer_output_scale.weight",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "experts.down_proj": "ffn_down_exps.weight",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
        },
        convert=convert,
    )
]
