"""A checkpoint's tokenizer, special tokens, chat template and sampling defaults, as GGUF metadata."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from puna.errors import PunaError
from puna.models.checkpoints.json_file import read_fields, read_json
from puna.models.checkpoints.sentencepiece_file import read_sentencepiece
from puna.models.merging import SPACE
from puna.models.pretokenizers import PRETOKENIZERS
from puna.models.source import Fields, ModelSource, Value
from puna.models.tokenizer import END_SPELLINGS, GEMMA_MARKS, Kind, Tokenizer, check_text
from puna.text_file import read_text

# GGUF only names the rules that tokenizer.json spells out. A name fits if it treats this text as they do.
_PROBE = (
    "It's 1234567 o'clock, WE'LL say:\n\n  camelCase HTTPServer(x_1)=>{a/b};\n/c\t\t3.14  15 $9 \r\n"
    "   naïve café, привет 你好123世界 こんにちは 한국어 🦙🚀 ½ \ufb01n... \n \n end  "
)
_MARKS = "नमस्ते สวัสดี"  # which only some families keep with their letters

# Some checkpoints do not mark the tokens of their own chat format as special.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].*>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def vocabulary_metadata(folder: Path, config: Fields, size: int) -> dict[str, Value]:
    """`size` is the number of embeddings, which may be more than the number of tokens."""
    own = read_json(folder / "special_tokens_map.json", required=False)
    own |= read_json(folder / "tokenizer_config.json", required=False)
    settings = Fields(folder / "tokenizer_config.json", own)
    generation = read_fields(folder / "generation_config.json", required=False)
    template = check_text(_chat_template(folder, settings))
    if (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists():
        fields, start = _from_sentencepiece(folder, settings, size), None
    else:
        family = config.text("model_type", "")
        fields, start = _from_tokenizer_json(folder / "tokenizer.json", family, size, template)
    fields |= _roles(folder, fields["tokens"], settings, generation, config)
    suppressed: object = generation.metadata.get("suppress_tokens")
    if suppressed:
        if not (isinstance(suppressed, list) and all(type(t) is int and 0 <= t < size for t in suppressed)):
            raise generation.error("suppress_tokens should be a list of token ids")
        fields["suppress_tokens"] = np.array(suppressed, np.int32)
    adds_bos = start is None or start == [fields.get("bos_token_id")]
    adds_bos = settings.flag("add_bos_token", adds_bos)
    metadata = _keyed(fields | {"add_bos_token": adds_bos}) | _sampling_defaults(generation)
    return metadata | ({"tokenizer.chat_template": template} if template else {})


def _keyed(fields: Mapping[str, Value]) -> dict[str, Value]:
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def _from_tokenizer_json(
    path: Path, family: str, size: int, template: str
) -> tuple[dict[str, Any], list[int]]:
    """The vocabulary, and what the tokenizer puts first in a text."""
    description = read_json(path)
    try:
        original = tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # the library raises nothing more specific
        raise PunaError(f"{path}: not a tokenizer: {error}") from error
    original.no_padding()
    original.no_truncation()
    added = original.get_added_tokens_decoder()
    for entry in added.values():
        minds_neighbours = (entry.lstrip or entry.rstrip or entry.single_word) and family != "phi3"
        if minds_neighbours and (entry.content in template or not _is_control(entry.content, entry.special)):
            raise PunaError(f"{path}: GGUF cannot hold how token {entry.content!r} treats the text beside it")
    own = {token: (spelling, Kind.NORMAL) for spelling, token in original.get_vocab(False).items()}
    fields = _tokens(path, own, {token: (e.content, e.special) for token, e in added.items()}, size)
    if family == "phi3" and (stripping := sorted(e.content for e in added.values() if e.rstrip)):
        fields["rstrip_tokens"] = stripping
    expected = original.encode(_PROBE, add_special_tokens=False).ids
    for rules in _candidate_rules(original, fields, family):
        if Tokenizer(ModelSource(path, _keyed(fields | rules), {})).encode(_PROBE, add_bos=False) == expected:
            return fields | rules, original.encode("").ids[:1]
    raise PunaError(f"{path}: cannot be converted: no supported tokenizer splits text as this one does")


def _from_sentencepiece(folder: Path, settings: Fields, size: int) -> dict[str, Any]:
    pieces, adds_space = read_sentencepiece(path := folder / "tokenizer.model")
    try:
        ids = read_json(folder / "added_tokens.json", required=False)
        added = {int(token): (spelling, False) for spelling, token in ids.items()}
        listed: Any = settings.metadata.get("added_tokens_decoder", {})
        for token, entry in listed.items():
            added[int(token)] = check_text(entry["content"]), bool(entry.get("special"))
    except (LookupError, ValueError, TypeError, AttributeError):
        raise PunaError(f"{folder}: the added tokens should each have an id and a text") from None
    fields = _tokens(path, {token: (p.spelling, p.kind) for token, p in enumerate(pieces)}, added, size)
    scores = np.full(size, -1000, np.float32)
    scores[: len(pieces)] = [piece.score for piece in pieces[:size]]
    prefix = settings.flag("add_prefix_space", adds_space)
    return fields | {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}


def _is_control(spelling: str, special: bool) -> bool:
    return spelling not in GEMMA_MARKS and (special or bool(_LOOKS_SPECIAL.fullmatch(spelling)))


def _tokens(
    path: Path, own: Mapping[int, tuple[str, int]], added: Mapping[int, tuple[str, bool]], size: int
) -> dict[str, Any]:
    """An added token with no embedding, such as Gemma 3's for images, is left out."""
    spellings = [f"[PAD{token}]" for token in range(size)]
    kinds = np.full(size, Kind.UNUSED, np.int32)
    for token, (spelling, kind) in own.items():
        if token < size:
            spellings[token], kinds[token] = spelling, kind
        elif token not in added:
            raise PunaError(f"{path}: token {spelling!r} has id {token}, but there are {size} embeddings")
    for token, (spelling, special) in added.items():
        if 0 <= token < size:
            spellings[token] = spelling
            kinds[token] = Kind.CONTROL if _is_control(spelling, special) else Kind.USER_DEFINED
    for token in np.flatnonzero(kinds == Kind.USER_DEFINED).tolist():  # matched against the raw text
        spellings[token] = spellings[token].replace(SPACE, " ")
    return {"tokens": spellings, "token_type": kinds}


def _candidate_rules(original: Any, fields: dict[str, Any], family: str) -> Iterator[dict[str, Value]]:
    model = json.loads(original.to_str())["model"]
    if model["type"] != "BPE":
        return
    merges = [" ".join(pair) for pair in model["merges"]]
    if model["byte_fallback"]:
        scores = np.zeros(len(fields["tokens"]), np.float32)
        for rank, (first, second) in reversed(list(enumerate(model["merges"]))):
            if (token := model["vocab"][first + second]) < len(scores):
                scores[token] = -rank
        kinds = fields["token_type"].copy()
        for byte in range(256):
            if (token := model["vocab"].get(f"<0x{byte:02X}>")) is not None:
                kinds[token] = Kind.BYTE
        common = {"scores": scores, "token_type": kinds}
        if family.startswith("gemma4"):
            yield common | {"model": "gemma4", "merges": merges, "add_space_prefix": False}
        for prefix in (True, False):
            yield common | {"model": "llama", "pre": "default", "add_space_prefix": prefix}
    elif original.pre_tokenizer:

        def agrees(name: str, text: str) -> bool:
            words = [text[start:end] for _, (start, end) in original.pre_tokenizer.pre_tokenize_str(text)]
            return words == PRETOKENIZERS[name].splitter()(text)

        def misfit(name: str) -> tuple[bool, bool]:
            return PRETOKENIZERS[name].whole_words != model["ignore_merges"], not agrees(name, _MARKS)

        if names := [name for name in PRETOKENIZERS if agrees(name, _PROBE)]:
            yield {"model": "gpt2", "pre": min(names, key=misfit), "merges": merges}


def _roles(folder: Path, spellings: list[str], settings: Fields, *configs: Fields) -> dict[str, Value]:
    """Which tokens begin and end a text. The tokenizer's word comes before the model's."""

    def ids(role: str) -> list[int]:
        spelling: object = settings.metadata.get(f"{role}_token")
        spelling = spelling.get("content") if isinstance(spelling, dict) else spelling
        found: list[object] = [spellings.index(spelling)] if spelling in spellings else []
        for config in configs:
            listed = config.metadata.get(f"{role}_token_id")
            found += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(t for t in found if type(t) is int and 0 <= t < len(spellings)))

    ends = ids("eos")
    ends[1:] = [token for token in ends[1:] if spellings[token] not in END_SPELLINGS]
    if len(ends) > 3:
        raise PunaError(f"{folder}: GGUF has room for three end tokens, and eos_token_id lists {ends}")
    roles = {"bos": ids("bos"), "unknown": ids("unk"), "padding": ids("pad")}
    roles |= {"eos": ends, "eot": ends[1:], "eom": ends[2:]}
    return {f"{role}_token_id": tokens[0] for role, tokens in roles.items() if tokens}


def _sampling_defaults(generation: Fields) -> dict[str, Value]:
    return {
        f"general.sampling.{key}": np.int32(generation.integer(name, low=-1))
        if name == "top_k"
        else np.float32(generation.number(name))
        for name, key in _SAMPLING.items()
        if generation.metadata.get(name) is not None
    }


def _chat_template(folder: Path, settings: Fields) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    template: Any = settings.metadata.get("chat_template")
    template = template or read_json(folder / "chat_template.json", required=False).get("chat_template")
    for entry in template if isinstance(template, list) else []:
        if isinstance(entry, dict) and entry.get("name") == "default":
            template = entry.get("template")
    return Fields(settings.path, {"chat_template": template}).text("chat_template", "")
