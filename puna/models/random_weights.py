"""Models with real shapes and random weights, made in memory, for timing a device with no download."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice, product
from math import log2, prod
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Format, Tensor
from puna.models.architectures import outline
from puna.models.source import ModelSource, Value
from puna.models.vectors import decode

DEVIATION = 0.02
DISTINCT_BLOCKS = 50021
"""The weights repeat after this many blocks. It is prime, so that neighbouring rows differ."""


class Shape(NamedTuple):
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool


SHAPES = {
    "llama-tiny": Shape(2, 256, 512, 4, 2, 64, 1024, tied=True),
    "llama-1b": Shape(16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "llama-3b": Shape(28, 3072, 8192, 24, 8, 128, 128256, tied=True),
    "llama-8b": Shape(32, 4096, 14336, 32, 8, 128, 128256, tied=False),
    "llama-70b": Shape(80, 8192, 28672, 64, 8, 128, 128256, tied=False),
}
MIXES = (*FORMATS, "Q4_K_M", "Q5_K_M")

_SCALE_OFFSETS = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}
"""Where a block has its f16 scale, if not first. A format with a minimum has that one next."""


def random_model(name: str) -> ModelSource:
    """The model called random:SHAPE:TYPE."""
    shape_name, _, mix = name.removeprefix("random:").partition(":")
    shape, mix = SHAPES.get(shape_name.lower()), mix.upper()
    if shape is None or mix not in MIXES:
        raise PunaError(
            f"{name}: a random model is named random:SHAPE:TYPE, "
            f"with a shape from {', '.join(SHAPES)} and a type from {', '.join(MIXES)}"
        )
    metadata = shape_metadata(shape)
    if file_type := gguf.LlamaFileType.__members__.get(f"MOSTLY_{mix}"):
        metadata["general.file_type"] = int(file_type)
    shapes = dict(outline(ModelSource(Path(name), metadata, {})).tensor_shapes())
    if not shape.tied:
        shapes["output.weight"] = shapes["token_embd.weight"]
    by_format: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    tensors = {}
    for tensor, dimensions in shapes.items():
        if len(dimensions) == 1:
            tensors[tensor] = Tensor(FORMATS["F32"], dimensions, np.ones(dimensions, "f4").view(np.uint8))
        else:
            by_format[_format_of(tensor, shape, mix)][tensor] = dimensions
    for format, group in by_format.items():
        tensors |= _matrices(FORMATS[format], group)
    return ModelSource(Path(name), metadata, tensors)


def shape_metadata(shape: Shape) -> dict[str, Value]:
    return {
        "general.architecture": "llama",
        "llama.block_count": shape.layers,
        "llama.context_length": 131072,
        "llama.embedding_length": shape.width,
        "llama.feed_forward_length": shape.ffn_width,
        "llama.attention.head_count": shape.heads,
        "llama.attention.head_count_kv": shape.kv_heads,
        "llama.attention.key_length": shape.head_size,
        "llama.attention.value_length": shape.head_size,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 500000.0,
        **_vocabulary(shape.vocabulary),
    }


def random_blocks(
    format: Format, block_count: int, deviation: float, generator: np.random.Generator
) -> NDArray[np.uint8]:
    """Flat blocks whose weights lie around zero."""
    if not format.quantized:
        weights = generator.normal(0, deviation, block_count).astype(np.float32)
        return gguf.quantize(weights, gguf.GGMLQuantizationType(format.ggml_type)).view(np.uint8)
    blocks = generator.integers(256, size=(block_count, format.block_bytes), dtype=np.uint8)
    if format.name in ("Q2_0", "TQ2_0"):  # code 3, which means 2, becomes 1, which means 0
        blocks &= ~(blocks << 1 & 0xAA)

    def sample(*factors: float) -> NDArray[np.float32]:
        _set_factors(format, blocks, factors)
        return decode(format, blocks[:2048])

    # Weights are linear in the scale and the minimum, so a sample of each part shows how to centre them.
    centred = format.has_minimum and format.bits > 1  # Q1_0's minimum is its scale
    unit = [1.0, -float(sample(1, 0).mean() / sample(0, 1).mean())] if centred else [1.0]
    _set_factors(format, blocks, np.multiply(unit, deviation / sample(*unit).std()).tolist())
    return blocks.reshape(-1)


def _set_factors(format: Format, blocks: NDArray[np.uint8], factors: Sequence[float]) -> None:
    """Give every block this scale, and minimum if it has one, as nearly as it can hold them."""
    halves = np.array(factors, np.float16)
    if format.name == "MXFP4":
        blocks[:, 0] = 127 + round(log2(factors[0]))
    elif format.name == "NVFP4":
        blocks[:, :4] = gguf.quants.NVFP4.fp32_to_ue4m3(np.array(factors))
    elif format.name == "IQ1_M":
        nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        blocks[:, _SCALE_OFFSETS.get(format.name, 0) :][:, : halves.nbytes] = halves.view(np.uint8)


def _format_of(tensor: str, shape: Shape, mix: str) -> str:
    """The _M mixes follow llama-quantize. Any other has one type, apart from the output matrix."""
    body = mix if mix in FORMATS else mix.removesuffix("_M")
    if tensor == ("token_embd.weight" if shape.tied else "output.weight"):
        return body if FORMATS[body].byte_count(256) >= 256 else "Q6_K"
    if mix != body and tensor.endswith(("attn_v.weight", "ffn_down.weight")):
        layer, first, last = int(tensor.split(".")[1]), shape.layers // 8, 7 * shape.layers // 8
        if not first <= layer < last or (layer - first) % 3 == 2:
            return "Q6_K"
    return body


def _matrices(format: Format, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Overlapping views of one buffer. A backend copies each as it repacks, so no step finds them cached."""
    generator = np.random.default_rng(format.ggml_type)
    period = random_blocks(format, DISTINCT_BLOCKS, DEVIATION, generator)
    sizes = {name: format.byte_count(prod(shape)) for name, shape in shapes.items()}
    buffer = np.tile(period, max(sizes.values()) // period.size + 2)
    buffer.flags.writeable = False
    starts = generator.integers(DISTINCT_BLOCKS, size=len(shapes)) * format.block_bytes
    return {
        name: Tensor(format, shapes[name], buffer[start : start + size])
        for (name, size), start in zip(sizes.items(), starts, strict=True)
    }


def _vocabulary(size: int) -> dict[str, Value]:
    """Byte-level BPE: the bytes, then short words, each a shorter one plus a letter, then BOS and EOS."""
    visible = [chr(byte) for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    stand_ins = [chr(256 + index) for index in range(256 - len(visible))]
    letters = stand_ins[ord(" ")] + ascii_lowercase
    spellings = (word for length in count(2) for word in product(letters, repeat=length))
    words = ["".join(word) for word in islice(spellings, size - 258)]
    types = np.full(size, gguf.TokenType.NORMAL, np.int32)
    types[-2:] = gguf.TokenType.CONTROL
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": [*visible, *stand_ins, *words, "<|begin_of_text|>", "<|end_of_text|>"],
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.bos_token_id": size - 2,
        "tokenizer.ggml.eos_token_id": size - 1,
        "tokenizer.ggml.add_bos_token": True,
    }
