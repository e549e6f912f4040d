"""A tiny seeded checkpoint of each family, with the names and the layout that its publisher uses."""

import json
from collections import ChainMap
from functools import cache
from pathlib import Path
from zlib import crc32

import numpy as np

from tests.models.files import byte_level_tokenizer, write_checkpoint

REFERENCE = Path(__file__).with_name("family_logits.npz")
COLUMNS = slice(None, None, 22)
"""The logits that the reference keeps."""
TOKENS = 200
"""Enough for layers with a window to give pages back."""

WIDTH, HEADS, KV_HEADS, HEAD, HIDDEN, VOCABULARY = 128, 4, 2, 32, 192, 352
EXPERTS, EXPERT_WIDTH, WINDOW = 8, 64, 24
LOCAL, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

_LLAMA = {
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "vocab_size": VOCABULARY,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_STRETCH = {"factor": 8.0, "original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", **_STRETCH}
_ROUTED = {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": EXPERT_WIDTH}
_MIXTRAL = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "intermediate_size": EXPERT_WIDTH}
_GEMMA = {"sliding_window": WINDOW, "query_pre_attn_scalar": HEAD}
_GEMMA4 = {
    "sliding_window": WINDOW,
    "layer_types": [LOCAL, FULL],
    "global_head_dim": 2 * HEAD,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
}
_QWEN35 = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e3,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
_FACTORS = {"short_factor": np.linspace(1, 1.5, 12).tolist(), "long_factor": np.linspace(1, 9, 12).tolist()}


def _text(model_type, **changes):
    layers = {"num_hidden_layers": len(changes["layer_types"])} if "layer_types" in changes else {}
    return {"model_type": model_type} | _LLAMA | layers | changes


def _multimodal(model_type, text):
    return {"model_type": model_type, "text_config": text}


CONFIGS = {
    "llama-3": _text(
        "llama",
        rope_scaling={"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCH},
    ),
    "llama-linear-biases": _text(
        "llama", rope_scaling={"type": "linear", "factor": 4.0}, attention_bias=True, mlp_bias=True
    ),
    "mixtral": _text("mixtral", rope_theta=1e4, rms_norm_eps=1e-5, **_MIXTRAL),
    "mistral3": _multimodal(
        "mistral3",
        _text(
            "ministral3",
            rope_parameters=_YARN
            | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
        ),
    ),
    "smollm3": _text("smollm3", num_hidden_layers=4),
    "granite": _text(
        "granite",
        attention_multiplier=0.1,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_scaling=2.0,
    ),
    "phi3-window": _text("phi3", sliding_window=WINDOW),
    "phi3-longrope": _text(
        "phi3",
        partial_rotary_factor=0.75,
        original_max_position_embeddings=64,
        rope_scaling={"type": "longrope", **_FACTORS},
    ),
    "qwen2-yarn": _text("qwen2", rope_scaling=_YARN),
    "qwen3": _text("qwen3", tie_word_embeddings=True),
    "qwen3moe": _text("qwen3_moe", norm_topk_prob=True, **_ROUTED),
    "qwen35": _multimodal("qwen3_5", _text("qwen3_5_text", layer_types=[LINEAR, FULL], **_QWEN35)),
    "qwen35moe": _text(
        "qwen3_5_moe_text",
        layer_types=[FULL, LINEAR],
        shared_expert_intermediate_size=HIDDEN,
        **_ROUTED,
        **_QWEN35,
    ),
    "gemma2": _text("gemma2", attn_logit_softcapping=4.0, final_logit_softcapping=5.0, **_GEMMA),
    "gemma3": _multimodal(
        "gemma3",
        _text(
            "gemma3_text",
            sliding_window_pattern=2,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
            **_GEMMA,
        ),
    ),
    "gemma4-shared-inputs": _multimodal(
        "gemma4",
        _text(
            "gemma4_text",
            **_GEMMA4 | {"layer_types": [LOCAL, FULL] * 2, "hidden_size_per_layer_input": 32},
            vocab_size_per_layer_input=VOCABULARY,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
        ),
    ),
    "gemma4-k=v-experts": _text(
        "gemma4_text",
        **_GEMMA4,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=EXPERTS,
        top_k_experts=3,
        moe_intermediate_size=EXPERT_WIDTH,
    ),
    "gemma4-unified": _multimodal(
        "gemma4_unified",
        _text("gemma4_unified_text", **_GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1),
    ),
    "gpt2": {
        "model_type": "gpt2",
        "n_embd": WIDTH,
        "n_head": HEADS,
        "n_layer": 2,
        "n_positions": 512,
        "vocab_size": VOCABULARY,
        "bos_token_id": None,
        "eos_token_id": None,
    },
    "gpt-oss": _text(
        "gpt_oss",
        sliding_window=WINDOW,
        rope_scaling=_YARN | {"truncate": False, "beta_fast": 4.0},
        **_MIXTRAL,
    ),
}


def _gpt2_shapes():
    shapes = {
        "wte.weight": (VOCABULARY, WIDTH),
        "wpe.weight": (512, WIDTH),
        "ln_f.weight": (WIDTH,),
        "ln_f.bias": (WIDTH,),
    }
    sizes = {
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_1": (WIDTH,),
        "ln_2": (WIDTH,),
    }
    sizes |= {"mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH)}
    for layer in range(2):
        for name, shape in sizes.items():
            shapes |= {f"h.{layer}.{name}.weight": shape, f"h.{layer}.{name}.bias": shape[-1:]}
    return shapes


def _mlp(name, hidden, parts=("gate_proj", "up_proj", "down_proj")):
    shapes = (hidden, WIDTH), (hidden, WIDTH), (WIDTH, hidden)
    return {f"{name}.{part}.weight": shape for part, shape in zip(parts, shapes, strict=True)}


def _mixer_shapes(config, kind, shared):
    family = config["model_type"]
    if kind == LINEAR:
        shapes = {
            "in_proj_qkv": (256, WIDTH),
            "in_proj_z": (128, WIDTH),
            "in_proj_a": (4, WIDTH),
            "in_proj_b": (4, WIDTH),
        }
        shapes |= {"conv1d": (256, 1, 4), "norm": (32,), "out_proj": (WIDTH, 128)}
        shapes = {f"{name}.weight": shape for name, shape in shapes.items()} | {
            "A_log": (4,),
            "dt_bias": (4,),
        }
        return {f"linear_attn.{name}": shape for name, shape in shapes.items()}
    own = config if kind == FULL else {}
    size, kv_heads = own.get("global_head_dim", HEAD), own.get("num_global_key_value_heads", KV_HEADS)
    rows = {
        "q": HEADS * size * (1 + family.startswith("qwen3_5")),
        "k": kv_heads * size,
        "v": kv_heads * size,
    }
    if family == "phi3":
        rows = {"qkv": sum(rows.values())}
    for part in "kv" if shared else "v" * own.get("attention_k_eq_v", False):
        del rows[part]
    shapes = {f"{part}_proj.weight": (count, WIDTH) for part, count in rows.items()}
    shapes["o_proj.weight"] = (WIDTH, HEADS * size)
    if family in ("qwen2", "gpt_oss") or config.get("attention_bias"):
        shapes |= {f"{part}_proj.bias": (count,) for part, count in rows.items()}
        shapes |= {} if family == "qwen2" else {"o_proj.bias": (WIDTH,)}
    if family.startswith(("qwen3", "gemma3", "gemma4")):
        shapes |= {f"{part}_norm.weight": (size,) for part in rows if part != "v"}
    if family == "gpt_oss":
        shapes["sinks"] = (HEADS,)
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def _ffn_shapes(config, shared):
    router, fused = (
        (EXPERTS, WIDTH),
        {
            "experts.gate_up_proj": (EXPERTS, 2 * EXPERT_WIDTH, WIDTH),
            "experts.down_proj": (EXPERTS, WIDTH, EXPERT_WIDTH),
        },
    )
    match config["model_type"]:
        case "phi3":
            return {"mlp.gate_up_proj.weight": (2 * HIDDEN, WIDTH), "mlp.down_proj.weight": (WIDTH, HIDDEN)}
        case "mixtral":
            each = (
                _mlp(f"block_sparse_moe.experts.{e}", EXPERT_WIDTH, ("w1", "w3", "w2"))
                for e in range(EXPERTS)
            )
            return {"block_sparse_moe.gate.weight": router} | dict(ChainMap(*each))
        case "qwen3_moe":
            each = (_mlp(f"mlp.experts.{e}", EXPERT_WIDTH) for e in range(EXPERTS))
            return {"mlp.gate.weight": router} | dict(ChainMap(*each))
        case "qwen3_5_moe_text":
            shapes = {
                "gate.weight": router,
                "shared_expert_gate.weight": (1, WIDTH),
                **_mlp("shared_expert", HIDDEN),
                **fused,
            }
            return {f"mlp.{name}": shape for name, shape in shapes.items()}
        case "gpt_oss":
            shapes = {"router.weight": router, "router.bias": (EXPERTS,)}
            for name, (_, rows, columns) in fused.items():
                shapes |= {name: (EXPERTS, columns, rows), f"{name}_bias": (EXPERTS, rows)}
            return {f"mlp.{name}": shape for name, shape in shapes.items()}
    shapes = _mlp("mlp", HIDDEN * (1 + shared))
    if config.get("mlp_bias"):
        shapes |= {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}
    if config.get("enable_moe_block"):
        shapes |= fused | {
            "router.proj.weight": router,
            "router.scale": (WIDTH,),
            "router.per_expert_scale": (EXPERTS,),
        }
        shapes |= {
            f"{when}_feedforward_layernorm_{n}.weight": (WIDTH,)
            for when, n in (("pre", 2), ("post", 1), ("post", 2))
        }
    return shapes


def _shapes(config):
    """Without the model's prefix."""
    family, count = config["model_type"], config["num_hidden_layers"]
    inputs = config.get("hidden_size_per_layer_input", 0)
    shapes = {"embed_tokens.weight": (VOCABULARY, WIDTH), "norm.weight": (WIDTH,)}
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] * family.startswith("gemma")
    extra = {"layer_scalar": (1,)} if family.startswith("gemma4") else {}
    if inputs:
        shapes["embed_tokens_per_layer.weight"] = (VOCABULARY, count * inputs)
        shapes["per_layer_model_projection.weight"] = (count * inputs, WIDTH)
        shapes["per_layer_projection_norm.weight"] = (inputs,)
        extra |= {
            "per_layer_input_gate.weight": (inputs, WIDTH),
            "per_layer_projection.weight": (WIDTH, inputs),
        }
        norms.append("post_per_layer_input_norm")
    for index, kind in enumerate(config.get("layer_types", [FULL] * count)):
        shared = index >= count - config.get("num_kv_shared_layers", 0)
        layer = {f"{norm}.weight": (WIDTH,) for norm in norms} | extra
        layer |= _mixer_shapes(config, kind, shared) | _ffn_shapes(config, shared)
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _values(family, name, shape):
    """Scores and logits of a few units, so that every part of a layer shows in the logits."""
    random = np.random.RandomState(crc32(name.encode()))  # whose stream NumPy promises to keep
    if name.endswith("A_log"):
        return random.uniform(-3, 0, shape)
    if name.endswith(("bias", "sinks")):
        return random.normal(2 * name.endswith("sinks"), 0.5, shape)
    if len(shape) == 1:
        offset = family.startswith(("gemma2", "gemma3", "qwen3_5")) and "linear_attn" not in name
        unscaled = family.startswith("gemma4") and "k_norm" in name  # its scores are not divided
        return random.uniform(0.6, 1.7, shape) * (0.2 if unscaled else 1) - offset
    gain = 3 if family == "gpt_oss" and name.endswith("gate_up_proj") else 1  # to reach the clamp
    gain *= 0.03 if family == "gpt_oss" and name.endswith("down_proj") else 1
    gain *= WIDTH**0.5 if name.endswith("router.proj.weight") else 1
    return random.normal(0, gain * shape[-1] ** -0.5, shape)


@cache
def weights(case):
    outer = CONFIGS[case]
    config = outer.get("text_config", outer)
    family = config["model_type"]
    prefix, output = "model.", "lm_head.weight"
    if outer["model_type"] in ("gemma3", "mistral3"):
        prefix, output = "language_model.model.", "language_model.lm_head.weight"
    elif outer is not config:
        prefix = "model.language_model."
    shapes = (
        _gpt2_shapes() if family == "gpt2" else {prefix + n: shape for n, shape in _shapes(config).items()}
    )
    if not config.get("tie_word_embeddings", family.startswith(("gemma", "gpt2", "smollm3"))):
        shapes[output] = (VOCABULARY, WIDTH)
    return {
        name: _values(family, name, shape).astype(np.float16).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_case(folder, case, config=None, tensors=None):
    """`config` changes the text model's settings, and None in `tensors` removes one."""
    stored = {
        name: values for name, values in (weights(case) | (tensors or {})).items() if values is not None
    }
    write_checkpoint(folder, _tokenizer(), stored, "F16")
    outer = CONFIGS[case]
    text = outer.get("text_config", outer) | (config or {})
    (folder / "config.json").write_text(
        json.dumps(outer | {"text_config": text} if "text_config" in outer else text)
    )
    return folder


_tokenizer = cache(byte_level_tokenizer)
