import json

import numpy as np
import pytest
import tokenizers
from tokenizers import pre_tokenizers

from puna.errors import PunaError
from puna.models.checkpoints.reader import read_checkpoint
from puna.models.tokenizer import Tokenizer
from tests.models import files
from tests.models.files import checkpoint_tensors, values_of, write_checkpoint, write_safetensors


@pytest.fixture
def read(tmp_path):
    return lambda **options: read_checkpoint(write_checkpoint(tmp_path, **options), "tiny")


def test_tensors_get_gguf_names_and_paired_rotation(read):
    source, stored = read(), checkpoint_tensors()
    assert len(source.tensors) == len(stored)
    for name, stored_name in [
        ("attn_v", "self_attn.v_proj"),
        ("ffn_up", "mlp.up_proj"),
        ("attn_norm", "input_layernorm"),
    ]:
        expected = stored[f"model.layers.0.{stored_name}.weight"]
        assert np.array_equal(values_of(source.tensors[f"blk.0.{name}.weight"]), expected)
    for part, heads in ("q", 4), ("k", 2):
        rows = [
            16 * head + pair + 8 * half for head in range(heads) for pair in range(8) for half in range(2)
        ]
        expected = stored[f"model.layers.0.self_attn.{part}_proj.weight"][rows]
        assert np.array_equal(values_of(source.tensors[f"blk.0.attn_{part}.weight"]), expected)


def test_shards_give_the_same_model(tmp_path, read):
    expected = {name: tensor.data.tobytes() for name, tensor in read().tensors.items()}
    (tmp_path / "model.safetensors").unlink()
    weight_map = {}
    for index, (name, values) in enumerate(checkpoint_tensors().items()):
        weight_map[name] = write_safetensors(tmp_path / f"model-{index}.safetensors", {name: values}).name
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert {
        name: t.data.tobytes() for name, t in read_checkpoint(tmp_path, "tiny").tensors.items()
    } == expected


def test_output_matrix_may_be_absent_only_if_tied(read):
    tensors = checkpoint_tensors()
    del tensors["lm_head.weight"]
    assert "output.weight" not in read(tensors=tensors, tie_word_embeddings=True).tensors
    with pytest.raises(PunaError, match=r"lm_head.weight is missing"):
        read(tensors=tensors)


def test_llama3_scaling_slows_only_long_wavelengths(read):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    source = read(rope_parameters=scaling | {"original_max_position_embeddings": 128, "rope_theta": 10_000})
    blend = (128 / (2 * np.pi * 10) - 1) / 3  # the third pair, with wavelength 20 pi, lies between 32 and 128
    expected = [1, 1, 1 / ((1 - blend) / 8 + blend), 8, 8, 8, 8, 8]
    assert values_of(source.tensors["rope_freqs.weight"]) == pytest.approx(expected)


def test_linear_scaling(read):
    source = read(rope_scaling={"type": "linear", "factor": 4}, rope_theta=5e5)
    assert source.text("llama.rope.scaling.type") == "linear"
    assert (source.number("llama.rope.scaling.factor"), source.number("llama.rope.freq_base")) == (4, 5e5)


@pytest.mark.parametrize(
    ("config", "length"), [({"sliding_window": 512}, 512), ({"sliding_window": None}, 8192), ({}, 4096)]
)
def test_mistrals_window_caps_the_context(read, config, length):
    assert read(model_type="mistral", **config).integer("llama.context_length") == length


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "bert"}, "model_type 'bert'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "'dynamic'"),
        ({"rope_theta": 0}, "rope_theta should be positive"),
        ({"hidden_size": "64"}, "config.json: hidden_size should be"),
        ({"num_hidden_layers": 2}, "model.layers.1.input_layernorm.weight is missing"),
        ({"num_key_value_heads": 4}, "k_proj.weight has shape"),
        ({"tensors": checkpoint_tensors() | {"score.weight": np.ones(2)}}, "'score.weight' has no place"),
    ],
)
def test_what_cannot_be_converted_is_named(read, options, cause):
    with pytest.raises(PunaError, match=cause):
        read(**options)


@pytest.mark.parametrize("build", [files.byte_level_tokenizer, files.sentencepiece_tokenizer])
def test_converted_vocabulary_encodes_like_the_original(read, build):
    original = build()
    tokenizer = Tokenizer(read(tokenizer=original))
    assert tokenizer.size == 352
    for text in (files.PROSE, " the   thing 🦙 in\tthere"):
        tokens = tokenizer.encode(text)
        assert tokens == original.encode(text).ids
        assert b"".join(map(tokenizer.piece, tokens)).decode().endswith(text)


@pytest.mark.parametrize(
    ("digits", "letters", "whole_words", "name"),
    [
        (r"\p{N}{1,3}", r"\p{L}", True, "llama-bpe"),
        (r"\p{N}{1,3}", r"\p{L}", False, "dbrx"),
        (r"\p{N}", r"\p{L}", False, "qwen2"),
        (r"\p{N}", r"\p{L}\p{M}", False, "qwen35"),
    ],
)
def test_pre_tokenizer_is_known_by_its_behaviour(read, digits, letters, whole_words, name):
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
    pattern = rf"{words}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    original = files.byte_level_tokenizer()
    original.model.ignore_merges = whole_words
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    original.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    assert read(tokenizer=original).text("tokenizer.ggml.pre") == name


def test_tokenizer_that_gguf_cannot_describe_is_refused(read):
    original = files.byte_level_tokenizer()
    original.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(PunaError, match="no supported tokenizer"):
        read(tokenizer=original)
    original = files.byte_level_tokenizer()
    original.add_tokens([tokenizers.AddedToken("<greedy>", rstrip=True)])
    with pytest.raises(PunaError, match="<greedy>"):
        read(tokenizer=original)


def test_special_tokens_and_template(tmp_path):
    original = files.byte_level_tokenizer()
    begin, _, end, turn = map(original.token_to_id, files.CONTROLS)
    processor = tokenizers.processors.TemplateProcessing(
        "<|begin|> $A", special_tokens=[("<|begin|>", begin)]
    )
    original.post_processor = processor
    write_checkpoint(tmp_path, original)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [40, turn]}), "utf-8-sig")
    source = read_checkpoint(tmp_path, "tiny")
    tokenizer = Tokenizer(source)
    assert (tokenizer.encode(""), tokenizer.eos, tokenizer.end_tokens) == ([begin], end, {end, turn, 40})
    assert source.text("tokenizer.chat_template") == files.CHATML
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert read_checkpoint(tmp_path, "tiny").text("tokenizer.chat_template") == "a\nb"
