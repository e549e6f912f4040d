"""Reads tokenizer.model, SentencePiece's protocol buffer."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from puna.errors import PunaError
from puna.models.mapped import map_file

MAX_BYTES = 16 << 20

# The numbers of the fields: of the file, of a piece, of the trainer's settings and of the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_SPELLING, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _BYTE_FALLBACK = 3, 35
_CHARACTER_MAP, _ADDS_SPACE, _DROPS_SPACES = 2, 3, 4
_BPE = 2


class Piece(NamedTuple):
    spelling: str
    score: float
    kind: int
    """As in tokenizer.ggml.token_type."""


def read_sentencepiece(path: Path) -> tuple[list[Piece], bool]:
    """The pieces, and whether a space goes before the text."""
    if len(content := map_file(path)) > MAX_BYTES:
        raise PunaError(f"{path}: not a SentencePiece model, which has at most {MAX_BYTES >> 20} MiB")
    pieces, others = [], {}
    try:
        for number, value in _fields(content[:]):
            if number == _PIECE:
                piece = dict(_fields(value))
                (score,) = struct.unpack("<f", piece.get(_SCORE, bytes(4)))
                pieces.append(Piece(piece[_SPELLING].decode(), score, piece.get(_KIND, 1) & 7))
            elif number in others:
                raise ValueError
            else:
                others[number] = value
        trainer, normalizer = (dict(_fields(others[number])) for number in (_TRAINER, _NORMALIZER))
    except (LookupError, ValueError, TypeError, AttributeError, struct.error):
        raise PunaError(f"{path}: not a SentencePiece model") from None
    if trainer.get(_ALGORITHM) != _BPE or not trainer.get(_BYTE_FALLBACK):
        raise PunaError(f"{path}: cannot be converted: only BPE with byte fallback is supported")
    if normalizer.get(_CHARACTER_MAP) or normalizer.get(_DROPS_SPACES, True):
        raise PunaError(f"{path}: cannot be converted: it normalizes text, which GGUF cannot describe")
    return pieces, bool(normalizer.get(_ADDS_SPACE, True))


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its whole number or its bytes."""
    at = 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            byte, at = message[at], at + 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        if (at := at + size) > len(message):
            raise ValueError
        yield number, message[at - size : at]
