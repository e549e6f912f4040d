"""llama-perplexity's file of a base model's predictions, which KL divergence is measured against.

After the header come the tokens of every chunk, then one distribution for each scored position.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from puna.engine.perplexity import MIN_CONTEXT, Chunks, scored_positions
from puna.errors import PunaError
from puna.kernels.scoring import Distributions, distribution_type
from puna.storage import check_parent, check_room, replacing

_MAGIC = b"_logits_"
_HEADER = struct.Struct("<8siii")  # magic, context, vocabulary, chunks


class Base(NamedTuple):
    chunks: Chunks
    distributions: Distributions


def read_base(path: Path, vocabulary: int) -> Base:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise PunaError(f"{path}: not a file of logits; --kl-divergence-base alone writes one")
    _, context, stored_vocabulary, count = _HEADER.unpack(header)
    if stored_vocabulary != vocabulary:
        raise PunaError(f"{path}: its vocabulary has {stored_vocabulary} tokens, the model's {vocabulary}")
    if context < MIN_CONTEXT or count < 1:
        raise PunaError(f"{path}: damaged, with {count} chunks of {context} tokens")
    if (size := path.stat().st_size) < (needed := _file_bytes(count, context, vocabulary)):
        raise PunaError(f"{path}: incomplete, with {size:,} of {needed:,} bytes")
    chunks = np.fromfile(path, "<i4", count * context, offset=_HEADER.size).reshape(count, context)
    if chunks.min() < 0 or chunks.max() >= vocabulary:
        raise PunaError(f"{path}: damaged, with token ids outside the vocabulary")
    rows = count * scored_positions(context)
    return Base(
        chunks, np.memmap(path, distribution_type(vocabulary), "r", _HEADER.size + chunks.nbytes, rows)
    )


@contextmanager
def writing_base(path: Path, chunks: Chunks, vocabulary: int) -> Iterator[BinaryIO]:
    """The file, ready for its distributions. It appears only if the block succeeds."""
    check_parent(path)
    if path.exists() and not _replaceable(path):
        raise PunaError(f"{path}: exists and is not a file of logits, so it is left alone; give another name")
    count, context = chunks.shape
    check_room(path, _file_bytes(count, context, vocabulary), "lower --chunks")
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, context, vocabulary, count) + chunks.astype("<i4").tobytes())
        yield file


def _replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) in (_MAGIC, b"")


def _file_bytes(count: int, context: int, vocabulary: int) -> int:
    chunk_bytes = 4 * context + scored_positions(context) * distribution_type(vocabulary).itemsize
    return _HEADER.size + count * chunk_bytes
