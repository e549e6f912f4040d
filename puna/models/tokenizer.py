"""Text to token ids and back, from a GGUF vocabulary, with the ids that llama.cpp gives."""

import string
from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache

import numpy as np

from puna.errors import PunaError
from puna.models.merging import SCHEMES
from puna.models.source import ModelSource


class Kind(IntEnum):
    """The values of tokenizer.ggml.token_type."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# Files often name only one of their end tokens, or mark them as ordinary, so these are known by spelling.
END_SPELLINGS = frozenset(
    {
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "</s>"),
        *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<EOT>"),
        *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    }
)
_END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_INFILL = {
    form.format(part) for form in ("<|fim_{}|>", "<fim_{}>") for part in ("prefix", "middle", "suffix")
}
# gpt-oss frames the parts of its answer with these, so they are printed.
_HARMONY = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"}
# So are the marks around reasoning, even where the file makes them control tokens.
_REASONING = {"<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"}
GEMMA_MARKS = {'<|"|>'} | {
    form.format(part) for form in ("<|{}>", "<{}|>") for part in ("channel", "tool_call", "tool_response")
}
"""Gemma 4's files make these user-defined, so that they are printed. A message still cannot forge them."""

_CACHED_WORDS, _CACHED_WORD_LENGTH = 1 << 16, 64


class Spellings:
    """Special tokens to look for. Most of a vocabulary's thousands share a few prefixes, which texts lack."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._order = {spelling: index for index, spelling in enumerate(spellings)}
        self._by_prefix = defaultdict(list)
        for spelling in self._order:
            self._by_prefix[spelling[:3]].append(spelling)

    def found_in(self, text: str) -> list[str]:
        """In the order in which they were given."""
        found = [s for prefix, group in self._by_prefix.items() if prefix in text for s in group if s in text]
        return sorted(found, key=self._order.__getitem__)


class Tokenizer:
    size: int
    bos: int | None
    eos: int | None
    add_bos: bool
    """The model expects BOS at the start of every sequence."""
    end_tokens: frozenset[int]
    """Any of them ends an answer."""
    suppressed: frozenset[int]
    """Never to be drawn, such as those that stand for an image."""
    controls: Spellings
    """Those that give a conversation its structure."""
    user_defined: Spellings
    """Those that are tokens wherever they stand."""

    def __init__(self, source: ModelSource) -> None:
        model = source.text("tokenizer.ggml.model")
        if model not in SCHEMES:
            raise source.error(f"the tokenizer {model!r} is not supported")
        self._source = source
        self._scheme = SCHEMES[model](source)
        self._spellings = self._scheme.spellings
        self.size = len(self._spellings)
        if self.size < 3:
            raise source.error(f"tokenizer.ggml.tokens has only {self.size} tokens")
        self.bos = self._named("bos", 1 if model == "llama" else None)
        self.eos = self._named("eos", 2 if model == "llama" else None)
        wants_bos = model == "gemma4" or source.flag("tokenizer.ggml.add_bos_token", self._scheme.add_bos)
        self.add_bos = wants_bos and self.bos is not None
        self._kinds = np.full(self.size, Kind.NORMAL)
        if "tokenizer.ggml.token_type" in source.metadata:
            kinds = source.numbers("tokenizer.ggml.token_type", self.size)
            self._kinds[:] = np.where(np.isin(kinds, list(Kind)), kinds, Kind.UNUSED)
        self._classify()
        listed = source.metadata.get("tokenizer.ggml.suppress_tokens")
        listed = listed if isinstance(listed, np.ndarray) else np.empty(0)
        self.suppressed = frozenset(map(int, listed[(listed >= 0) & (listed < self.size)]))
        self._encode_word = lru_cache(_CACHED_WORDS)(self._scheme.encode)
        self._stripping = self._find_stripping()

    def encode(self, text: str, *, add_bos: bool = True, parse_special: bool = False) -> list[int]:
        """`add_bos` adds BOS only for a model that expects it. `parse_special` recognizes control tokens."""
        tokens = self.encode_parts(self.split_special(check_text(text), parse_special))
        return [self.bos, *tokens] if add_bos and self.add_bos and self.bos is not None else tokens

    def split_special(self, text: str, parse_special: bool) -> list[str | int]:
        """Special tokens, and the text between them. Where two overlap, the longer wins."""
        parts: list[str | int] = [text]
        for spelling in (self._specials if parse_special else self.user_defined).found_in(text):
            token = self._special_ids[spelling]
            strip = spelling in self._stripping
            unsplit, parts = parts, []
            for part in unsplit:
                first, *rest = part.split(spelling) if isinstance(part, str) else [part]
                parts.append(first)
                for after in map(str, rest):
                    parts += token, after.lstrip(string.whitespace) if strip else after
        return parts

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Tokens stay as they are, and text is encoded with no regard to special tokens."""
        tokens = []
        for part in parts:
            if isinstance(part, int):
                tokens.append(part)
            elif part:
                for word in self._scheme.words(part):
                    short = len(word) <= _CACHED_WORD_LENGTH
                    tokens += self._encode_word(word) if short else self._scheme.encode(word)
        return tokens

    def piece(self, token: int, special: bool = False) -> bytes:
        """What a token prints, which may be part of a character. Control tokens print only if `special`."""
        if not 0 <= token < self.size:
            raise PunaError(f"token {token} is outside the vocabulary of {self.size}")
        spelling, kind = self._spellings[token], self._kinds.item(token)
        if kind == Kind.NORMAL:
            return self._scheme.decode(spelling)
        if kind == Kind.BYTE:
            try:
                return bytes.fromhex(spelling[3:5])
            except ValueError:
                raise self._source.error(f"token {token} is marked as a byte, but is {spelling!r}") from None
        special = special or spelling in self._always_printed
        if kind == Kind.USER_DEFINED or (special and kind in (Kind.CONTROL, Kind.UNKNOWN)):
            return spelling.encode("utf-8", "surrogateescape")
        return b""

    def _named(self, role: str, default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        return self._source.integer(key, high=self.size - 1) if key in self._source.metadata else default

    def _find_stripping(self) -> set[str]:
        """The special tokens that swallow the white space after them. Only puna's own files list them."""
        if self._source.has(key := "tokenizer.ggml.rstrip_tokens"):
            return set(self._source.texts(key))
        if any(name in self._source.text("general.name", "").lower() for name in ("phi-3", "phi3")):
            return self._special_ids.keys() - {"<unk>", "<s>", "<|endoftext|>"}
        return set()

    def _classify(self) -> None:
        """Find the end tokens and the special tokens, mending the kinds that files get wrong."""
        watched = END_SPELLINGS | _INFILL | _HARMONY
        known = {s: token for s in watched if (token := self._scheme.ids.find(s)) is not None}
        if "<|tool_response>" in known:  # Gemma 4, for which this is HTML
            known.pop("</s>", None)
        printed = _HARMONY | {"<|end|>"} if {"<|return|>", "<|call|>"} <= known.keys() else _HARMONY
        for spelling, token in known.items():
            self._kinds[token] = Kind.USER_DEFINED if spelling in printed else Kind.CONTROL
        ends = {self.eos, *map(self._named, _END_KEYS), *map(known.get, END_SPELLINGS)}
        older_gemma = "<end_of_turn>" in known and known.get("</s>") != self.eos
        html = {"</s>"} if older_gemma else set()
        self._always_printed = _REASONING | html
        self.end_tokens = frozenset(
            t for t in ends if t is not None and self._spellings[t] not in printed | html
        )

        special = np.flatnonzero((self._kinds >= Kind.UNKNOWN) & (self._kinds <= Kind.USER_DEFINED)).tolist()
        lengths = {t: len(self.piece(t, special=True)) for t in special if self._spellings[t]}
        ids: dict[str, int] = {}
        for token in sorted(lengths, key=lambda token: -lengths[token]):
            ids.setdefault(self._spellings[token], token)
        plain = {spelling for spelling, token in ids.items() if self._kinds[token] == Kind.USER_DEFINED}
        self._special_ids = ids
        self._specials = Spellings(ids)
        self.user_defined = Spellings(spelling for spelling in ids if spelling in plain)
        plain -= printed | GEMMA_MARKS
        self.controls = Spellings(spelling for spelling in ids if spelling not in plain)


def check_text(text: str) -> str:
    """Refuse the lone surrogates that stand for bad bytes in arguments, or that JSON can carry."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PunaError(f"the text is not valid UTF-8, at character {error.start + 1}") from None
    return text
