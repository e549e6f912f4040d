"""Token ids against llama-tokenize's, for every pre-tokenizer name."""

import json
import random
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest

from puna.errors import PunaError
from puna.models.gguf_file import read_gguf
from puna.models.locate import open_model
from puna.models.pretokenizers import PRETOKENIZERS
from puna.models.tokenizer import Tokenizer
from tests.models.files import PROSE, byte_level_tokenizer, vocabulary_of, write_gguf

pytestmark = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama-tokenize on PATH")

FRAGMENTS = [
    *("1", "23", "4567", "3.14", "½", "٣٤", "\u2167", "²"),
    *(
        " ",
        " ",
        " ",
        "  ",
        "     ",
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        "\r",
        "\u00a0",
        "\u3000",
        "\u2028",
        "\x0b",
        "\x85",
    ),
    *("'s", "'T", "'re", "'VE", "'m", "'Ll", "'d", "'", "\u2019s", "'\u017f"),
    *("the", "Hello", "HTTP", "camelCase", "a", "Z", "É", "naïve", "e\u0301", "ПРИвет", "ǅ", "\u02b0", "ß"),
    *("你好", "世界", "こんにちは", "カナ", "한국어", "नमस्ते", "สวัสดี", "مرحبا", "。", "\uff0c"),
    *("🦙", "👩\u200d💻", "❤\ufe0f", "€", "©", "\ufeff", "\u200b", "\x01", "\x1c", "\x7f", "\u2581"),
    *("...", "->", "://", "<think>", "<|im_end|>", "<s>", *'!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~'),
]


def random_lines(seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12))) for _ in range(1500)]


@cache
def greedy_vocabulary():
    """Trained without splitting words, so that a boundary out of place changes the ids."""
    tokenizer = byte_level_tokenizer(random_lines(0), size=4000, split=False)
    metadata = vocabulary_of(tokenizer)
    del metadata["tokenizer.ggml.merges"][::50]  # leaves words that only a whole-word lookup finds
    return metadata


@cache
def starter_vocabulary():
    try:
        source = open_model(None, None, offline=True)
    except PunaError:
        pytest.skip("the starter model is not in the cache")
    fields = {key: list(source.texts(f"tokenizer.ggml.{key}")) for key in ("tokens", "merges")}
    fields |= {key: source.metadata[f"tokenizer.ggml.{key}"] for key in ("model", "token_type")}
    return {f"tokenizer.ggml.{key}": value for key, value in (fields | {"bos_token_id": 1}).items()}


def assert_same_ids(folder, metadata, parse_special=True):
    path = write_gguf(folder / "vocabulary.gguf", metadata)
    text = PROSE + "".join(random_lines(0) + random_lines(1))
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape"]
    command += [] if parse_special else ["--no-parse-special"]
    expected = json.loads(
        subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    )
    tokenizer = Tokenizer(read_gguf(path))
    tokens = tokenizer.encode(text, parse_special=parse_special)
    start = next((i for i, (a, b) in enumerate(zip(tokens, expected, strict=False)) if a != b), len(tokens))
    ours, theirs = (
        [tokenizer.piece(t, True) for t in ids[max(start - 4, 0) : start + 6]] for ids in (tokens, expected)
    )
    assert ours == theirs
    assert tokens == expected


@pytest.mark.parametrize("vocabulary", [greedy_vocabulary, starter_vocabulary])
@pytest.mark.parametrize("name", PRETOKENIZERS)
def test_byte_level(tmp_path, vocabulary, name):
    assert_same_ids(tmp_path, vocabulary() | {"tokenizer.ggml.pre": name})


@pytest.mark.parametrize("parse_special", [True, False])
@pytest.mark.parametrize("model", ["llama", "gemma4"])
def test_characters(tmp_path, model, parse_special):
    text = "".join(random_lines(0)[:150]).replace(" ", "▁")
    words = sorted({text[start : start + size] for start in range(len(text)) for size in (1, 2, 3)} - {"<s>"})
    tokens = ["<unk>", "<s>", "</s>", "<think>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    fields = {
        "model": model,
        "tokens": tokens,
        "token_type": [2, 3, 3, 4] + [6] * 256 + [1] * len(words),
        "scores": np.random.default_rng(0).integers(-9, 0, len(tokens)).astype(float),  # with many ties
        "merges": [f"{word[:-1]} {word[-1]}" for word in words if word[1:]],
        "bos_token_id": 1,
    }
    assert_same_ids(
        tmp_path, {f"tokenizer.ggml.{key}": value for key, value in fields.items()}, parse_special
    )
