"""Text files as people save them: prompts, grammars, schemas, templates, keys, chats and lines of JSON."""

import codecs
import io
import sys
from pathlib import Path
from typing import BinaryIO

from puna.errors import PunaError

STDIN = Path("-")

_START_BYTES = 4096


def read_text(path: Path, exact: bool = False) -> str:
    """Unless it is to be `exact`, the text loses its BOM, and its CRLFs become LFs."""
    try:
        if path == STDIN:
            return _read(sys.stdin.buffer, "standard input", exact)
        with path.open("rb") as file:
            return _read(file, str(path), exact)
    except OSError as error:
        raise PunaError(f"{path}: {error.strerror}") from error


def check_start(start: bytes, where: str) -> None:
    """Without its BOM, UTF-16 would pass for UTF-8. And a model given by mistake is not read whole."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise PunaError(f"{where} is UTF-16 text; convert it to UTF-8")
    if 0 in start[:_START_BYTES]:
        raise PunaError(f"{where} has zero bytes, as UTF-16 and binary files do; it should be UTF-8 text")


def decoded(content: bytes, where: str, encoding: str = "utf-8") -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise PunaError(
            f"{where}: line {line} is not UTF-8 text (byte 0x{byte:02X}); convert it to UTF-8"
        ) from error


def _read(file: BinaryIO, where: str, exact: bool) -> str:
    if exact:
        return decoded(file.read(), where)
    check_start(start := file.read(_START_BYTES), where)
    return io.StringIO(decoded(start + file.read(), where, "utf-8-sig"), newline=None).read()
