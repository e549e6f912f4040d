"""A Hugging Face checkpoint, presented with the names and the layout that a GGUF of it has."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from puna.kernels.formats import FORMATS, Tensor
from puna.kernels.operands import Attention
from puna.models.architectures import FAMILIES, Architecture, check_tensors, outline
from puna.models.architectures.config import start_draft
from puna.models.architectures.family import Draft, Family, unconvertible
from puna.models.checkpoints.json_file import read_fields
from puna.models.checkpoints.safetensors_file import read_stored
from puna.models.checkpoints.scaled import logical_tensors, quantization
from puna.models.checkpoints.vocabulary import vocabulary_metadata
from puna.models.rearranging import paired, reordered, stacked
from puna.models.source import Fields, ModelSource, Value

_BY_MODEL_TYPE = {model_type: family for family in FAMILIES.values() for model_type in family.model_types}
_FIXED = {"rope_interleaved": False, "use_sliding_window": False, "is_causal": True}
_NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate", "up", "down", "gate_up")},
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.experts.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.w2": "ffn_down_exps",
    "block_sparse_moe.experts.w3": "ffn_up_exps",
    "norm": "output_norm",
    "lm_head": "output",
}
_NAME = re.compile(r"(?:model\.|language_model\.|transformer\.)*(?:(?:layers|h)\.(\d+)\.)?(.*)", re.DOTALL)
_EXPERT = re.compile(r"(.*experts)\.(\d{1,4})(\..*)\.weight")
_NOT_WEIGHTS = re.compile(r".*rotary_emb\.inv_freq|attn\.(masked_)?bias")
_NOT_TEXT = re.compile(r"(mtp|visual|(vision|audio)_\w+|embed_(vision|audio)|multi_modal_projector)\..*")
"""What other senses need, and the blocks that predict further tokens."""


def read_checkpoint(folder: Path, name: str) -> ModelSource:
    """Refuses whatever a GGUF would compute differently from transformers. No weight is read yet."""
    config = read_config(folder)
    family = _BY_MODEL_TYPE[config.text("model_type")]
    draft = start_draft(config, family)
    spellings = _rename(ModelSource(folder, {}, logical_tensors(config, read_stored(folder))), family, draft)
    family.convert(draft)
    if "ffn_gate_up_exps" not in family.traits.fused:
        draft.part_experts("weight", -2)

    metadata: dict[str, Value] = {
        "general.architecture": family.name,
        "general.name": name,
        **{f"{family.name}.{key}": value for key, value in draft.metadata.items()},
    }
    size = config.integer("vocab_size")
    # The tokenizer is slow to read, so it waits until all else is known to be sound.
    source = ModelSource(folder, metadata | {"tokenizer.ggml.tokens": [""] * size}, draft.tensors)
    architecture = outline(source)
    if architecture.tied and not config.flag("tie_word_embeddings", False):
        raise source.error("tensor lm_head.weight is missing")
    check_tensors(source, architecture, lambda name: spellings.get(name) or _usual_spelling(name, family))
    if not family.traits.halves:
        _pair_neighbours(draft, architecture)
    return replace(source, metadata=metadata | vocabulary_metadata(folder, config, size))


def read_config(folder: Path) -> Fields:
    """The settings of the text model, under Llama's keys and with the family's defaults."""
    outer = read_fields(folder / "config.json")
    inner = outer.section("text_config")
    quantization(outer)
    for model_type in outer.text("model_type"), inner.text("model_type", outer.text("model_type")):
        if model_type not in _BY_MODEL_TYPE:
            raise outer.error(
                f"model_type {model_type!r} cannot be converted, only {', '.join(_BY_MODEL_TYPE)}"
            )
    family = _BY_MODEL_TYPE[model_type]
    settings: dict[str, Any] = {**family.config, **outer.metadata, **inner.metadata}
    settings |= {
        key: settings[alias] for key, alias in family.aliases.items() if settings.get(alias) is not None
    }
    activation = {} if family.traits.activation == "gelu" else {"hidden_act": "silu"}
    for key, value in {**_FIXED, **activation, **family.fixed}.items():
        if settings.get(key) not in (None, value):
            raise unconvertible(outer, key)
    return replace(outer, metadata=settings)


def _rename(stored: ModelSource, family: Family, draft: Draft) -> dict[str, str]:
    """Adds the tensors to `draft`, and returns what each was called. Experts stored apart are stacked."""
    names, spellings = {**_NAMES, **family.names}, {}
    experts: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for spelling, tensor in stored.tensors.items():
        layer, rest = _NAME.findall(spelling)[0]
        if _NOT_WEIGHTS.fullmatch(rest) or (not layer and _NOT_TEXT.fullmatch(rest)):
            continue
        if expert := _EXPERT.fullmatch(rest):
            stack = names.get(expert[1] + expert[3], "").removesuffix(".weight")
            name = f"{stack}.weight" if stack else ""
        else:
            stem, _, kind = rest.rpartition(".")
            name = names.get(rest) or (f"{names[stem]}.{kind}" if stem in names else "")
        readable = tensor.format.name in FORMATS or name.endswith((".blocks", ".scales"))  # MXFP4's parts
        known = name and tensor.shape and readable
        name = f"blk.{layer}.{name}" if layer else name
        if not known or name in draft.tensors:
            raise stored.error(f"tensor {spelling!r} has no place in the {family.name} architecture")
        spellings[name] = spelling
        if expert:
            experts[name][int(expert[2])] = tensor
        else:
            draft.tensors[name] = tensor
    for name, each in experts.items():
        if sorted(each) != list(range(len(each))) or len({(t.format, t.shape) for t in each.values()}) > 1:
            raise stored.error(f"some experts like {spellings[name]} are missing, or differ in type or shape")
        draft.tensors[name] = stacked([each[index] for index in range(len(each))])
    return spellings


def _usual_spelling(name: str, family: Family) -> str:
    """Of a tensor that the checkpoint lacks."""
    layer, rest = re.findall(r"(?:blk\.(\d+)\.)?(.*)", name)[0]
    stem, _, kind = rest.rpartition(".")
    spellings = {name: spelling for spelling, name in [*reversed(_NAMES.items()), *family.names.items()]}
    rest = spellings.get(rest) or f"{spellings.get(stem, stem)}.{kind}"
    return f"model.layers.{layer}.{rest}" if layer else f"model.{rest}"


def _pair_neighbours(draft: Draft, architecture: Architecture) -> None:
    """transformers turns element i of a head with i + size / 2, and these families' GGUFs 2i with 2i + 1."""
    for index, layer in enumerate(architecture.layers):
        assert isinstance(layer.mixer, Attention)
        for part, heads in ("q", layer.mixer.heads), ("k", layer.mixer.kv_heads):
            order = paired(heads, layer.mixer.head_size, layer.rotated)
            for name in f"blk.{index}.attn_{part}.weight", f"blk.{index}.attn_{part}.bias":
                if name in draft.tensors:
                    draft.tensors[name] = reordered(draft.tensors[name], order)
