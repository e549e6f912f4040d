"""How each family of byte-level BPE vocabularies cuts text into words, which merges never cross."""

import re
from collections.abc import Callable
from typing import NamedTuple

LONG_TEXT = 4096
"""A longer one is split by a call that lets go of the GIL, so that it holds up no other thread."""
CHUNK = 1 << 14
"""Splitting takes 150 bytes a character, so it goes by chunks. They end where every family ends a word."""


class Pretokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces left by the one before, at both ends of every match."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    add_bos: bool = False
    """For files that do not say."""

    def splitter(self) -> Callable[[str], list[str]]:
        from tokenizers import Regex, Tokenizer, models, pre_tokenizers

        steps = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(p), "isolated") for p in self.patterns])
        whole = Tokenizer(models.WordLevel({"": 0}, ""))
        whole.pre_tokenizer = steps

        def split(text: str) -> list[str]:
            if len(text) <= LONG_TEXT:
                return [word for word, _ in steps.pre_tokenize_str(text)]
            chunks = re.findall(f"(?s).{{{CHUNK},}}?[a-z](?= [a-z])|.+", text)
            return [chunk[a:b] for chunk in chunks for a, b in whole.encode_batch([chunk])[0].offsets]

        return split


_SPACES = r"\s+(?!\S)|\s+"
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _gpt4(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{symbols}|\s*[\r\n]+|{_SPACES}",)


def _cased(digits: str, ending: str = "") -> tuple[str]:
    # As in llama.cpp, only ASCII letters have a case here, and combining marks are not letters.
    upper, lower = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|{_SPACES}",)


_FAMILIES = {
    "gpt-2 phi-2 mpt olmo": Pretokenizer((_GPT2,)),
    "smollm starcoder refact command-r": Pretokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral": Pretokenizer(_gpt4(r"\p{N}{1,3}"), True, add_bos=True),
    "dbrx smaug-bpe": Pretokenizer(_gpt4(r"\p{N}{1,3}")),
    "qwen2 deepseek-r1-qwen stablelm2": Pretokenizer(_gpt4(r"\p{N}")),
    "qwen35": Pretokenizer(_gpt4(r"\p{N}", letters=r"\p{L}\p{M}")),
    "tekken": Pretokenizer(_cased(r"\p{N}"), True, add_bos=True),
    "gpt-4o llama4": Pretokenizer(_cased(r"\p{N}{1,3}", ending=f"(?:{_CONTRACTION})?")),
    "deepseek-coder": Pretokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+", r"\p{N}")
    ),
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}

PRETOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
"""By the value of tokenizer.ggml.pre."""
