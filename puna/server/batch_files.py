"""A batch job's files. The output has a record for each line, in order, and is the job's only state."""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import lock_descriptor

from puna.errors import PunaError
from puna.server.replies import to_json
from puna.server.requests import MAX_BYTES
from puna.text_file import check_start

_HEAD = re.compile(rb'\{"line": (\d+), "key": "([0-9a-f]{8})-[0-9a-f]{12}", ')
_ARRAY = re.compile(rb"\s*\[\s*(\{|$)")
_BREAKS = re.compile("[\x7f-\x9f\u2028\u2029]")
"""JSON lets them stand in a string, but some readers end a line there, and terminals obey some."""


class Line(NamedTuple):
    number: int
    ordinal: int
    """How many lines before it are not blank."""
    text: bytes
    """Without the white space around it. It is cut short, beyond `MAX_BYTES`, if it is longer."""


def read_lines(file: BinaryIO, first: int = 1, ordinal: int = 0) -> Iterator[Line]:
    """Those that are not blank. Between two, the file stands at the start of a line."""
    for number in count(first):
        text = rest = file.readline(MAX_BYTES + 1)
        if not text:
            return
        if number == 1:
            check_start(text, file.name)
            if _ARRAY.match(text.removeprefix(codecs.BOM_UTF8)):
                raise PunaError(f"{file.name} is one JSON array; give a request on each line (JSONL)")
        while rest and not rest.endswith(b"\n"):
            rest = file.readline(1 << 16)
        if len(text) > MAX_BYTES or (text := text.removeprefix(codecs.BOM_UTF8).strip()):
            yield Line(number, ordinal, text)
            ordinal += 1


def record(settings: str, line: Line, fields: dict[str, Any]) -> bytes:
    text = _BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", to_json(fields, ensure_ascii=False))
    return _head(settings, line) + text[1:].encode(errors="backslashreplace") + b"\n"


def _head(settings: str, line: Line) -> bytes:
    key = f"{settings}-{hashlib.sha256(line.text).hexdigest()[:12]}"
    return f'{{"line": {line.number}, "key": "{key}", '.encode()


class Output:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.records = 0
        self.errors = 0
        self.first_error = ""
        self.tokens = 0
        """In prompts and answers."""

    def resume(self, lines: Iterator[Line], *settings: str) -> Iterator[Line]:
        """Those of `lines` that have no record yet. A record may have any of the `settings` in its key."""
        file, line = self._file, next(lines, None)
        file.seek(0)
        while start := file.readline(256):
            heads = [_head(key, line) for key in settings] if line else []
            if not any(head.startswith(start[: len(head)]) for head in heads):
                raise PunaError(f"{file.name} {self._mismatch(start, settings)}; name a new output file")
            text = start if start.endswith(b"\n") else start + file.readline()
            if not text.endswith(b"\n"):  # a kill cut it short
                file.truncate(file.tell() - len(text))
                break
            try:
                self._count(text)
            except (ValueError, LookupError, TypeError):
                raise PunaError(f"{file.name}: line {self.records + 1} is damaged") from None
            line = next(lines, None)
        return chain([line], lines) if line else lines

    def write(self, records: list[bytes]) -> None:
        for text in records:
            self._count(text)
        self._file.write(b"".join(records))
        self._file.flush()

    def _count(self, text: bytes) -> None:
        # Log-probabilities would take several times their text's memory.
        fields = json.loads(text, object_hook=lambda value: None if "logprob" in value else value)
        if "error" in fields:
            self.errors += 1
            self.first_error = self.first_error or f"line {fields['line']}: {fields['error']['message']}"
        else:
            self.tokens += fields["usage"]["total_tokens"]
        self.records += 1

    def _mismatch(self, start: bytes, settings: Sequence[str]) -> str:
        if not (match := _HEAD.match(start)):
            return f"has something other than a record of `puna batch` in line {self.records + 1}"
        if match[2].decode() not in settings:
            return "was written with another model or other settings"
        return f"answers another input, or this one has changed at or before line {int(match[1])}"


@contextmanager
def open_output(path: Path, source: BinaryIO) -> Iterator[Output]:
    """For this process alone. What it holds stays as it is."""
    if path.exists() and not path.is_file():
        raise PunaError(f"{path} is not a regular file, which a job needs in order to resume")
    if path.exists() and os.path.samestat(path.stat(), os.fstat(source.fileno())):
        raise PunaError(f"{path} is both the input and the output")
    with path.open("a+b") as file:
        if not lock_descriptor(file.fileno(), blocking=False):
            raise PunaError(f"another job is writing to {path}")
        yield Output(file)
        os.fsync(file.fileno())
