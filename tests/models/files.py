"""Tiny model files, written without any of the code under test."""

import json
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from puna.models.source import ModelSource

SHARED = Path(__file__).parents[3] / "shared"
PROSE = "Hello there, the other theory holds 1234567 things.\n\nIt's the  user's assistant. 你好 é"
CONTROLS = ["<|begin|>", "<|im_start|>", "<|im_end|>", "<|eot_id|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_gguf(path, metadata=(), tensors=(), **options):
    """Each tensor is an f32 or int8 array, or an f32 array and the name of the type to store it in."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in dict(metadata).items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, entry in dict(tensors).items():
        if isinstance(entry, tuple):
            kind = gguf.GGMLQuantizationType[entry[1]]
            writer.add_tensor(name, gguf.quantize(entry[0], kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, entry if entry.dtype == np.int8 else entry.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def values_of(tensor):
    rows = tensor.data.reshape(*tensor.shape[:-1], -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor.format.name])


def random_values(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def byte_level_tokenizer(texts=(PROSE,), size=320, split=True):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def sentencepiece_tokenizer():
    words = ["he", "th", "▁t", "the", "▁the", "▁th", "er", "▁▁", "▁▁▁", "in", "ing", "▁h"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theringos", *words]
    merges = [
        (w[:i], w[i:]) for w in words for i in range(len(w) - 1, 0, -1) if {w[:i], w[i:]} <= set(pieces)
    ]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(pieces[:3])
    return tokenizer


def vocabulary_of(tokenizer, **fields):
    """GGUF metadata for a byte-level tokenizer."""
    tokens = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    added = tokenizer.get_added_tokens_decoder()
    kinds = [1 if token not in added else 3 if added[token].special else 4 for token in range(len(tokens))]
    fields = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": np.int32(kinds),
        "merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        "bos_token_id": tokenizer.token_to_id("<|begin|>"),
        "eos_token_id": tokenizer.token_to_id("<|im_end|>"),
    } | fields
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}


def source_of(metadata):
    return ModelSource(Path("model.gguf"), metadata, {})


def write_safetensors(path, tensors, dtype="F32"):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        kind = "U8" if values.dtype == np.uint8 else dtype
        stored = (
            values if kind == "U8" else gguf.quantize(values, gguf.GGMLQuantizationType[kind])
        ).tobytes()
        offsets = [len(data), len(data) + len(stored)]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": offsets}
        data += stored
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    return path


def checkpoint_tensors():
    shapes = {
        "input_layernorm": (64,),
        "post_attention_layernorm": (64,),
        "self_attn.q_proj": (64, 64),
        "self_attn.k_proj": (32, 64),
        "self_attn.v_proj": (32, 64),
        "self_attn.o_proj": (64, 64),
        "mlp.gate_proj": (96, 64),
        "mlp.up_proj": (96, 64),
        "mlp.down_proj": (64, 96),
    }
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (352, 64), "model.norm": (64,), "lm_head": (352, 64)}
    rng = np.random.default_rng(0)
    return {f"{name}.weight": rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def write_checkpoint(folder, tokenizer=None, tensors=None, dtype="F32", **config):
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 1,
        "max_position_embeddings": 8192,
        "vocab_size": 352,
    } | config
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"bos_token": "<|begin|>", "eos_token": {"content": "<|im_end|>"}, "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    write_safetensors(folder / "model.safetensors", tensors or checkpoint_tensors(), dtype)
    return folder
