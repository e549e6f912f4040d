"""A checkpoint's tokenizer, special tokens and chat template, as GGUF metadata."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from puna.errors import PunaError
from puna.models.pretokenizers import PRETOKENIZERS
from puna.models.safetensors_file import read_json
from puna.models.source import Fields, ModelSource, Value
from puna.models.tokenizer import END_SPELLINGS, Kind, Tokenizer, check_text

# GGUF only names the rules that tokenizer.json spells out. A name fits if it treats this text as they do.
_PROBE = (
    "It's 1234567 o'clock, WE'LL say:\n\n  camelCase HTTPServer(x_1)=>{a/b};\n/c\t\t3.14  15 $9 \r\n"
    "   naïve café, привет 你好123世界 こんにちは 한국어 🦙🚀 ½ \ufb01n... \n \n end  "
)
_MARKS = "नमस्ते สวัสดี"  # which only some families keep with their letters


def vocabulary_metadata(folder: Path, config: Fields, size: int) -> dict[str, Value]:
    """`size` is the number of embeddings, which may be more than the number of tokens."""
    path = folder / "tokenizer.json"
    description = read_json(path)
    try:
        original = tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # the library raises nothing more specific
        raise PunaError(f"{path}: not a tokenizer: {error}") from error
    original.no_padding()
    original.no_truncation()
    settings = read_json(folder / "special_tokens_map.json", required=False)
    settings |= read_json(folder / "tokenizer_config.json", required=False)
    template = check_text(_chat_template(folder, settings))

    fields = _tokens(path, original, size, template) | _roles(folder, original, config, settings, size)
    expected = original.encode(_PROBE, add_special_tokens=False).ids
    for rules in _candidate_rules(original, fields):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in (fields | rules).items()}
        if Tokenizer(ModelSource(path, metadata, {})).encode(_PROBE, add_bos=False) == expected:
            return metadata | ({"tokenizer.chat_template": template} if template else {})
    raise PunaError(f"{path}: cannot be converted: no supported tokenizer splits text as this one does")


def _tokens(path: Path, original: Any, size: int, template: str) -> dict[str, Any]:
    spellings = [f"[PAD{token}]" for token in range(size)]
    kinds = np.full(size, Kind.UNUSED, np.int32)
    for spelling, token in original.get_vocab().items():
        if token >= size:
            raise PunaError(f"{path}: token {spelling!r} has id {token}, but there are {size} embeddings")
        spellings[token], kinds[token] = spelling, Kind.NORMAL
    for token, added in original.get_added_tokens_decoder().items():
        # Some checkpoints do not mark the tokens of their own chat format as special.
        control = added.special or (added.content[:2] in ("<|", "<\uff5c") and added.content[-1] == ">")
        kinds[token] = Kind.CONTROL if control else Kind.USER_DEFINED
        if (added.lstrip or added.rstrip or added.single_word) and (not control or added.content in template):
            raise PunaError(f"{path}: GGUF cannot hold how token {added.content!r} treats the text beside it")
    return {"tokens": spellings, "token_type": kinds}


def _candidate_rules(original: Any, fields: dict[str, Any]) -> Iterator[dict[str, Value]]:
    model = json.loads(original.to_str())["model"]
    if model["type"] != "BPE":
        return
    if model["byte_fallback"]:
        scores = np.zeros(len(fields["tokens"]), np.float32)
        for rank, (first, second) in reversed(list(enumerate(model["merges"]))):
            scores[model["vocab"][first + second]] = -rank
        kinds = fields["token_type"].copy()
        kinds[[t for byte in range(256) if (t := model["vocab"].get(f"<0x{byte:02X}>")) is not None]] = (
            Kind.BYTE
        )
        for prefix in (True, False):
            yield {"model": "llama", "scores": scores, "token_type": kinds, "add_space_prefix": prefix}
    elif original.pre_tokenizer:

        def agrees(name: str, text: str) -> bool:
            words = [text[start:end] for _, (start, end) in original.pre_tokenizer.pre_tokenize_str(text)]
            return words == PRETOKENIZERS[name].splitter()(text)

        names = [name for name in PRETOKENIZERS if agrees(name, _PROBE)]
        names.sort(
            key=lambda n: (PRETOKENIZERS[n].whole_words != model["ignore_merges"], not agrees(n, _MARKS))
        )
        for name in names[:1]:
            yield {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]]}


def _roles(
    folder: Path, original: Any, config: Fields, settings: dict[str, Any], size: int
) -> dict[str, Value]:
    """Which tokens begin and end a text. The tokenizer's word comes before the model's."""
    generation = read_json(folder / "generation_config.json", required=False)

    def ids(role: str) -> list[int]:
        spelling = settings.get(f"{role}_token")
        spelling = spelling.get("content") if isinstance(spelling, dict) else spelling
        found = [original.token_to_id(check_text(spelling))] if isinstance(spelling, str) else []
        for listed in (generation.get(f"{role}_token_id"), config.metadata.get(f"{role}_token_id")):
            found += listed if isinstance(listed, list) else [listed]
        return list(dict.fromkeys(token for token in found if type(token) is int and 0 <= token < size))

    bos, ends = ids("bos")[:1], ids("eos")
    ends[1:] = [token for token in ends[1:] if original.id_to_token(token) not in END_SPELLINGS]
    if len(ends) > 3:
        raise PunaError(f"{folder}: GGUF has room for three end tokens, and eos_token_id lists {ends}")
    roles = [*zip(["bos"], bos, strict=False), *zip(["eos", "eot", "eom"], ends, strict=False)]
    adds_bos = bool(bos) and original.encode("").ids[:1] == bos
    return {
        **{f"{role}_token_id": token for role, token in roles},
        "add_bos_token": Fields(folder / "tokenizer_config.json", settings).flag("add_bos_token", adds_bos),
    }


def _chat_template(folder: Path, settings: dict[str, Any]) -> str:
    if (path := folder / "chat_template.jinja").exists():
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise PunaError(f"{path}: {error}") from error
    template: Any = settings.get("chat_template")
    for entry in template if isinstance(template, list) else []:
        if isinstance(entry, dict) and entry.get("name") == "default":
            template = entry.get("template")
    return Fields(folder / "tokenizer_config.json", {"chat_template": template}).text("chat_template", "")
