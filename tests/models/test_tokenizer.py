import random
from itertools import pairwise

import numpy as np
import pytest

from puna.errors import PunaError
from puna.models import pretokenizers
from puna.models.gguf_file import read_gguf
from puna.models.merging import merge
from puna.models.tokenizer import Tokenizer
from tests.models.files import PROSE, SHARED, byte_level_tokenizer, source_of, vocabulary_of

ORIGINAL = byte_level_tokenizer()
BEGIN, END, TURN, THINK = map(ORIGINAL.token_to_id, ["<|begin|>", "<|im_end|>", "<|eot_id|>", "<think>"])


def tokenizer_with(**fields):
    return Tokenizer(source_of(vocabulary_of(ORIGINAL, **fields)))


def characters(tokens, model="llama", name="tiny", **fields):
    """A vocabulary of characters, in which later tokens have lower scores and those in <> are controls."""
    tokens = ["<unk>", "<s>", "</s>", *tokens]
    kinds = [6 if token.startswith("<0x") else 3 if token[0] == "<" else 1 for token in tokens]
    fields |= {
        "model": model,
        "tokens": tokens,
        "token_type": np.int32(kinds),
        "scores": -np.arange(len(tokens)),
    }
    return Tokenizer(
        source_of({"general.name": name} | {f"tokenizer.ggml.{k}": v for k, v in fields.items()})
    )


def pieces(tokenizer, text):
    return [tokenizer.piece(t, special=True).decode() for t in tokenizer.encode(text, parse_special=True)]


@pytest.mark.skipif(not (SHARED / "vocab").is_dir(), reason="needs llama.cpp's vocabulary fixtures")
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_published_fixtures(name):
    tokenizer = Tokenizer(read_gguf(SHARED / f"vocab/{name}.gguf"))
    texts = (SHARED / f"vocab/{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = (SHARED / f"vocab/{name}.gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) > 40
    assert [tokenizer.encode(text, add_bos=False) for text in texts] == [
        [*map(int, ln.split())] for ln in lines
    ]


def test_merge_matches_a_plain_search():
    rng = random.Random(0)
    for _ in range(300):
        ranks = {"".join(rng.choices("ab", k=rng.randint(2, 5))): rng.randrange(4) for _ in range(12)}
        word = "".join(rng.choices("ab", k=rng.randrange(14)))
        expected = list(word)
        while pairs := [(ranks[a + b], i) for i, (a, b) in enumerate(pairwise(expected)) if a + b in ranks]:
            _, i = min(pairs)
            expected[i : i + 2] = [expected[i] + expected[i + 1]]
        assert merge(word, lambda a, b, ranks=ranks: ranks.get(a + b)) == expected


def test_byte_level_matches_the_tokenizers_package_and_loses_no_byte():
    tokenizer = tokenizer_with()
    text = PROSE + "".join(map(chr, range(400))) + "🦙<think>"
    assert tokenizer.encode(text) == ORIGINAL.encode(text).ids
    assert b"".join(map(tokenizer.piece, tokenizer.encode(text))) == text.encode()


def test_control_tokens_are_read_and_printed_only_on_request():
    tokenizer = tokenizer_with()
    assert tokenizer.encode("<|im_end|><think>", parse_special=True) == [END, THINK]
    assert END not in (tokens := tokenizer.encode("<|im_end|><think>")) and tokens[-1] == THINK
    assert [tokenizer.piece(END), tokenizer.piece(END, special=True)] == [b"", b"<|im_end|>"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, []),
        ({"add_bos_token": True}, [BEGIN]),
        ({"pre": "llama-bpe"}, [BEGIN]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
    ],
)
def test_bos_is_added_if_the_model_expects_it(fields, expected):
    assert tokenizer_with(**fields).encode("") == expected
    assert tokenizer_with(**fields).encode("", add_bos=False) == []


def test_end_tokens_are_found_by_key_and_by_spelling():
    assert tokenizer_with(eot_token_id=40).end_tokens == {END, TURN, 40}
    assert characters(["<|end|>"]).end_tokens == {2, 3}
    harmony = characters(["<|end|>", "<|return|>", "<|call|>"])
    assert (harmony.end_tokens, harmony.piece(3)) == ({2, 4, 5}, b"<|end|>")
    assert characters(["<|tool_response>"], "gemma4", merges=[]).end_tokens == {3}
    gemma = characters(["<end_of_turn>", "<eos>"], eos_token_id=4)
    assert (gemma.end_tokens, gemma.piece(2)) == ({3, 4}, b"</s>")


@pytest.mark.parametrize("family", dict.fromkeys(pretokenizers.PRETOKENIZERS.values()))
def test_a_long_text_is_split_as_a_short_one_is(monkeypatch, family):
    text, split = f" {PROSE}🦙\r\n\0 e\u0301 it's a b  c 1 d\n e ", family.splitter()
    words = split(text)
    monkeypatch.setattr(pretokenizers, "LONG_TEXT", 0)
    monkeypatch.setattr(pretokenizers, "CHUNK", 1)
    assert split(text) == words


def test_sentencepiece_spaces_scores_and_bytes():
    tokens = [*"▁abc", "bc", "ab", "c▁", "<0x0A>"]
    assert pieces(characters(tokens), "abc\n</s>c a") == ["<s>", " ", "a", "bc", "\n", "</s>", " ", "c ", "a"]
    assert pieces(characters(tokens, add_space_prefix=False), "a") == ["<s>", "a"]
    assert pieces(characters(tokens, name="Phi-3"), "</s>\n a") == ["<s>", "</s>", " ", "a"]


def test_gemma4_merges_by_its_list_within_lines():
    tokenizer = characters([*"▁ab\n", "ab", "▁a", "\n\n"], "gemma4", merges=["▁ a", "a b"], bos_token_id=1)
    assert pieces(tokenizer, "ab ab\n\nb") == ["<s>", "ab", " a", "b", "\n\n", "b"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "bert"}, "tokenizer 'bert'"),
        ({"pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"eos_token_id": 9999}, "eos_token_id should be"),
        ({"token_type": np.ones(2)}, "token_type should be"),
    ],
)
def test_bad_vocabularies_are_named(fields, cause):
    with pytest.raises(PunaError, match=cause):
        tokenizer_with(**fields)


def test_bad_text_and_ids_are_refused():
    with pytest.raises(PunaError, match="not valid UTF-8"):
        tokenizer_with().encode("a\udcff")
    with pytest.raises(PunaError, match="outside the vocabulary"):
        tokenizer_with().piece(-1)
