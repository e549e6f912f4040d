"""The JSON objects in a Hugging Face folder, read within limits."""

import json
from pathlib import Path
from typing import Any

from puna.errors import PunaError
from puna.models.gguf_file import MAX_HEADER_BYTES
from puna.models.mapped import map_file
from puna.models.source import Fields

MAX_JSON_VALUES = 3_000_000
"""Each costs up to 100 bytes once it is parsed. Gemma 4's tokenizer has the most, about 1,800,000."""


def read_fields(path: Path, required: bool = True) -> Fields:
    return Fields(path, read_json(path, required))


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """The object in a file. A file that is not `required` may be absent, which reads as empty."""
    if not required and not path.exists():
        return {}
    if len(content := map_file(path)) > MAX_HEADER_BYTES:
        raise PunaError(f"{path}: larger than the limit of {MAX_HEADER_BYTES >> 20} MiB")
    return parse_object(path, content[:])


def parse_object(path: Path, content: bytes) -> dict[str, Any]:
    if sum(map(content.count, b",[{")) > MAX_JSON_VALUES:
        raise PunaError(f"{path}: holds more than the limit of {MAX_JSON_VALUES:,} values")
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise PunaError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise PunaError(f"{path}: should hold a JSON object")
    return value
