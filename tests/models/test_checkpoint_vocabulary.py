import json
import struct

import pytest
import tokenizers
from tokenizers import AddedToken, normalizers

from puna.errors import PunaError
from puna.models.checkpoints.vocabulary import vocabulary_metadata
from puna.models.source import Fields
from puna.models.tokenizer import Tokenizer
from tests.models.files import PROSE, byte_level_tokenizer, sentencepiece_tokenizer, source_of


@pytest.fixture
def convert(tmp_path):
    """Each of `files` is a JSON file, named without its ending."""

    def run(original, family="llama", size=400, **files):
        if original:
            original.save(str(tmp_path / "tokenizer.json"))
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return source_of(vocabulary_metadata(tmp_path, Fields(tmp_path, {"model_type": family}), size))

    return run


def gemma_tokenizer():
    original = sentencepiece_tokenizer()
    original.normalizer = normalizers.Replace(" ", "▁")
    return original


def test_gemma_3s_added_spaces_and_its_token_without_an_embedding(convert):
    original = gemma_tokenizer()
    original.add_tokens([AddedToken(s, normalized=False) for s in ("▁▁", "▁▁▁", "<unused0>")])
    size = original.get_vocab_size()
    original.add_special_tokens(["<image_soft_token>"])
    tokenizer = Tokenizer(convert(original, "gemma3_text", size))
    text = "the   one  in there"
    assert tokenizer.encode(text) == original.encode(text).ids
    assert b"".join(map(tokenizer.piece, [*tokenizer.encode(text), size - 1])).decode() == text


def test_gemma_4_lists_its_merges_and_prints_its_channel(convert):
    original = gemma_tokenizer()
    original.add_special_tokens(["<|channel>", "<|turn>"])
    source = convert(original, "gemma4_text", tokenizer_config={"bos_token": "<s>"})
    tokenizer = Tokenizer(source)
    assert source.text("tokenizer.ggml.model") == "gemma4"
    assert tokenizer.encode(PROSE) == [1, *original.encode(PROSE).ids]
    marks = original.encode("<|channel><|turn>").ids
    assert source.metadata["tokenizer.ggml.token_type"][marks].tolist() == [4, 3]
    assert tokenizer.controls.found_in("<|channel>") == ["<|channel>"]


def test_phi_3s_tokens_may_swallow_spaces(convert):
    original = sentencepiece_tokenizer()
    original.add_special_tokens([AddedToken("<|end|>", rstrip=True)])
    settings = {"chat_template": "<|end|>\n"}
    source = convert(original, "phi3", tokenizer_config=settings)
    assert original.token_to_id("<|end|>") in Tokenizer(source).end_tokens
    text = "a<|end|>\n the"  # whatever the model is called
    assert Tokenizer(source).encode(text, add_bos=False, parse_special=True) == original.encode(text).ids
    with pytest.raises(PunaError, match="text beside it"):
        convert(original, "llama", tokenizer_config=settings)


@pytest.mark.parametrize(
    ("ending", "digits", "name"), [("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "{1,3}", "gpt-4o"), ("", "", "tekken")]
)
def test_pre_tokenizers_that_heed_case(convert, ending, digits, name):
    lead, upper, lower = (
        r"[^\r\n\p{L}\p{N}]?",
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    )
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    pattern = rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    original, steps = byte_level_tokenizer(), tokenizers.pre_tokenizers
    original.model.ignore_merges = True
    original.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(pattern), "isolated"), steps.ByteLevel(False, use_regex=False)]
    )
    assert convert(original).text("tokenizer.ggml.pre") == name


def test_sampling_defaults_and_a_multimodal_models_template(convert):
    defaults = {"temperature": 0.5, "top_k": 20, "top_p": None, "repetition_penalty": 1.25, "do_sample": True}
    source = convert(byte_level_tokenizer(), generation_config=defaults, chat_template={"chat_template": "t"})
    found = {key.rpartition(".")[2]: value for key, value in source.metadata.items() if "sampling" in key}
    assert found == {"temp": 0.5, "top_k": 20, "penalty_repeat": 1.25}
    assert source.text("tokenizer.chat_template") == "t"
    with pytest.raises(PunaError, match=r"generation_config.json: temperature should be"):
        convert(None, generation_config={"temperature": "hot"})


def test_suppressed_tokens(convert):
    source = convert(byte_level_tokenizer(), generation_config={"suppress_tokens": [7, 399]})
    assert Tokenizer(source).suppressed == {7, 399}
    with pytest.raises(PunaError, match="suppress_tokens should be"):
        convert(None, generation_config={"suppress_tokens": [400]})


def sentencepiece_model(original, algorithm=2):
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    model = b""
    for token in range(original.get_vocab_size()):
        spelling = original.id_to_token(token)
        kind = 3 if token < 3 else 6 if spelling.startswith("<0x") else 1
        model += field(1, field(1, spelling.encode()) + struct.pack("<BfBB", 0x15, -token, 0x18, kind))
    return model + field(2, bytes([0x18, algorithm, 0x98, 0x02, 1])) + field(3, b"\x20\x00")


def test_a_checkpoint_with_only_tokenizer_model(convert, tmp_path):
    original = sentencepiece_tokenizer()
    (tmp_path / "tokenizer.model").write_bytes(sentencepiece_model(original))
    settings = {"bos_token": "<s>", "added_tokens_decoder": {"398": {"content": "<end>", "special": True}}}
    tokenizer = Tokenizer(convert(None, tokenizer_config=settings, added_tokens={"<b>": 399}))
    assert tokenizer.encode(PROSE) == [1, *original.encode(PROSE).ids]
    assert tokenizer.encode("<b><end>", parse_special=True) == [1, 399, 398]
    for content, cause in (
        (sentencepiece_model(original, algorithm=1), "only BPE"),
        (sentencepiece_model(original)[:-3], "not a SentencePiece model"),
        (b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
    ):
        (tmp_path / "tokenizer.model").write_bytes(content)
        with pytest.raises(PunaError, match=cause):
            convert(None)
