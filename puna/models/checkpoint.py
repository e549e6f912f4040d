"""A Hugging Face checkpoint, presented with the names and the layout that a GGUF of it has."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from puna.kernels.formats import FORMATS, Tensor
from puna.models.checkpoint_vocabulary import vocabulary_metadata
from puna.models.safetensors_file import read_json, read_safetensors, weight_names
from puna.models.source import Fields, ModelSource, Value


def read_checkpoint(folder: Path, name: str) -> ModelSource:
    """Refuses whatever GGUF's llama architecture would compute differently from transformers."""
    config = read_config(folder)
    width, heads = config.integer("hidden_size", low=1), config.integer("num_attention_heads", low=1)
    head_size = config.integer("head_dim", width // heads, low=2)
    if head_size % 2:
        raise config.error(f"heads of odd size, {head_size}, are not supported")
    sizes = {
        "block_count": config.integer("num_hidden_layers", low=1),
        "context_length": _context_length(config),
        "embedding_length": width,
        "feed_forward_length": config.integer("intermediate_size", low=1),
        "attention.head_count": heads,
        "attention.head_count_kv": config.integer("num_key_value_heads", heads, low=1),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": head_size,
        "vocab_size": config.integer("vocab_size", low=1),
    }
    stored: dict[str, Tensor] = {}
    for file in weight_names(folder):
        stored |= read_safetensors(folder / file)
    tensors = _rename(ModelSource(folder, {}, stored), sizes, config.flag("tie_word_embeddings", False))
    rope, rope_tensors = _rope(config, head_size)
    epsilon = {"attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6)}
    metadata: dict[str, Value] = {
        "general.architecture": "llama",
        "general.name": name,
        **{f"llama.{key}": value for key, value in (sizes | epsilon | rope).items()},
        **vocabulary_metadata(folder, config, sizes["vocab_size"]),
    }
    return ModelSource(folder, metadata, _PairedRotation(rope_tensors | tensors, head_size))


def read_config(folder: Path) -> Fields:
    config = Fields(folder / "config.json", read_json(folder / "config.json"))
    if (family := config.text("model_type")) not in ("llama", "mistral"):
        raise config.error(f"model_type {family!r} cannot be converted, only llama and mistral")
    only = {
        "quantization_config": None,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
    }
    for key, value in only.items():
        if config.metadata.get(key) not in (None, value):
            raise config.error(f"a checkpoint with this {key} cannot be converted")
    return config


def _context_length(config: Fields) -> int:
    """Up to the length of its sliding window, a Mistral attends as Llama does."""
    length = config.integer("max_position_embeddings", low=1)
    if config.text("model_type") != "mistral":
        return length
    default = length if "sliding_window" in config.metadata else 4096  # null turns the window off
    return min(length, config.integer("sliding_window", default, low=1))


def _rope(config: Fields, head_size: int) -> tuple[dict[str, Value], dict[str, Tensor]]:
    settings: Mapping[str, Any] = config.metadata
    parameters = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(parameters, dict):
        raise config.error("the RoPE parameters should be a JSON object")
    rope = Fields(config.path, {"rope_theta": settings.get("rope_theta", 10_000)} | parameters)

    def positive(key: str) -> float:
        if (value := rope.number(key)) <= 0:
            raise config.error(f"RoPE's {key} should be positive, not {value}")
        return value

    if rope.number("partial_rotary_factor", 1) != 1:
        raise config.error("a checkpoint with this partial_rotary_factor cannot be converted")
    base = positive("rope_theta")
    metadata: dict[str, Value] = {"rope.freq_base": base}
    match rope.text("rope_type", rope.text("type", "default")):
        case "default":
            return metadata, {}
        case "linear":
            return metadata | {"rope.scaling.type": "linear", "rope.scaling.factor": positive("factor")}, {}
        case "llama3":
            # Pairs that turn often within the original context keep their rate; those that turn seldom are
            # slowed by the whole factor. GGUF stores what each frequency is divided by.
            frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
            turns = positive("original_max_position_embeddings") * frequencies / (2 * np.pi)
            kept = np.interp(turns, [positive("low_freq_factor"), positive("high_freq_factor")], [0, 1])
            divisors = (1 / (kept + (1 - kept) / positive("factor"))).astype(np.float32)
            tensor = Tensor(FORMATS["F32"], divisors.shape, divisors.view(np.uint8))
            return metadata, {"rope_freqs.weight": tensor}
        case other:
            raise config.error(f"RoPE scaling of type {other!r} cannot be converted, only linear and llama3")


def _rename(stored: ModelSource, sizes: dict[str, int], tied: bool) -> dict[str, Tensor]:
    width, hidden, vocabulary = sizes["embedding_length"], sizes["feed_forward_length"], sizes["vocab_size"]
    queries = sizes["attention.head_count"] * sizes["attention.key_length"]
    keys = sizes["attention.head_count_kv"] * sizes["attention.key_length"]
    tensors = {}
    unused = {name for name in stored.tensors if not name.endswith(".rotary_emb.inv_freq")}

    def take(name: str, stored_name: str, *shape: int) -> None:
        tensors[f"{name}.weight"] = stored.tensor(f"{stored_name}.weight", *shape)
        unused.remove(f"{stored_name}.weight")

    take("token_embd", "model.embed_tokens", vocabulary, width)
    for index in range(sizes["block_count"]):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        take(f"{block}.attn_norm", f"{layer}.input_layernorm", width)
        take(f"{block}.attn_q", f"{layer}.self_attn.q_proj", queries, width)
        take(f"{block}.attn_k", f"{layer}.self_attn.k_proj", keys, width)
        take(f"{block}.attn_v", f"{layer}.self_attn.v_proj", keys, width)
        take(f"{block}.attn_output", f"{layer}.self_attn.o_proj", width, queries)
        take(f"{block}.ffn_norm", f"{layer}.post_attention_layernorm", width)
        take(f"{block}.ffn_gate", f"{layer}.mlp.gate_proj", hidden, width)
        take(f"{block}.ffn_up", f"{layer}.mlp.up_proj", hidden, width)
        take(f"{block}.ffn_down", f"{layer}.mlp.down_proj", width, hidden)
    take("output_norm", "model.norm", width)
    if not tied or "lm_head.weight" in unused:
        take("output", "lm_head", vocabulary, width)
    if unused:
        raise stored.error(f"tensor {min(unused)!r} has no place in the llama architecture")
    return tensors


class _PairedRotation(Mapping[str, Tensor]):
    """transformers rotates element i of a head with i + size / 2, and GGUF's llama rotates 2i with 2i + 1.

    The rows of Q and K are reordered as each is asked for, so that only one is in memory at a time.
    """

    def __init__(self, tensors: dict[str, Tensor], head_size: int) -> None:
        self._tensors = tensors
        self._head_size = head_size

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if not name.endswith((".attn_q.weight", ".attn_k.weight")):
            return tensor
        halves = tensor.data.reshape(tensor.shape[0] // self._head_size, 2, self._head_size // 2, -1)
        return replace(tensor, data=halves.swapaxes(1, 2).reshape(-1))

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
