"""Models with real shapes and random weights, made in memory, for timing a device with no download."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice, product
from math import log2, prod
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy as np
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Format, Tensor, scaled
from puna.models.architectures import outline, rotary
from puna.models.conversion.mixes import always_f32, favoured
from puna.models.random_shapes import SHAPES, Settings, Shape
from puna.models.rearranging import of_floats
from puna.models.source import ModelSource, Value
from puna.models.vectors import decode

DEVIATION = 0.02
DISTINCT_BLOCKS = 50021
"""The weights repeat after this many blocks. It is prime, so that neighbouring rows differ."""

ROUTED_EMBEDDING_DEVIATION = 4.0
"""Random attention draws tokens together, and so onto the same few experts, unless they start far apart."""

MIXES = (*FORMATS, "Q4_K_M", "Q5_K_M")

_SCALE_OFFSETS = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}
"""Where a block has its f16 scale, if not first. A format with a minimum has that one next."""
_FOR_ODD_WIDTHS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1"}


def random_model(name: str, layers: int | None = None) -> ModelSource:
    """The model called random:SHAPE:TYPE. With fewer `layers`, its vocabulary shrinks in proportion."""
    shape_name, _, mix = name.removeprefix("random:").partition(":")
    shape, mix = SHAPES.get(shape_name.lower()), mix.upper()
    if shape is None or mix not in MIXES:
        raise PunaError(
            f"{name}: a random model is named random:SHAPE:TYPE, "
            f"with a shape from {', '.join(SHAPES)} and a type from {', '.join(MIXES)}"
        )
    if layers and layers < shape.layers:
        shape = shape._replace(layers=layers, vocabulary=shape.vocabulary * layers // shape.layers)
    return random_source(Path(name), shape, mix)


def random_source(path: Path, shape: Shape, mix: str) -> ModelSource:
    metadata = shape_metadata(shape)
    if file_type := gguf.LlamaFileType.__members__.get(f"MOSTLY_{mix}"):
        metadata["general.file_type"] = int(file_type)
    shapes = dict(outline(ModelSource(path, metadata, {})).tensor_shapes())
    if not shape.tied:
        shapes["output.weight"] = shapes["token_embd.weight"]
    tensors = {}
    if shape.family == "gemma4":
        for layer in range(5, shape.layers, 6):
            # Without a window, a quarter of a head turns, and the keys serve as values.
            tensors[rotary.DIVISORS] = of_floats(np.repeat([1, 1e30, 1e30, 1e30], shape.head_size // 8))
            del shapes[f"blk.{layer}.attn_v.weight"]
    groups: dict[tuple[str, float], dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, dimensions in shapes.items():
        if name.endswith("ssm_a"):
            tensors[name] = of_floats(-np.geomspace(0.01, 10, dimensions[0]))
        elif ("norm" in name and name.endswith(".weight")) or name.endswith(".scale"):
            tensors[name] = of_floats(np.ones(dimensions))
        else:
            deviation = (
                ROUTED_EMBEDDING_DEVIATION if shape.routed and name == "token_embd.weight" else DEVIATION
            )
            groups[_format_of(name, dimensions, shape, mix), deviation][name] = dimensions
    for (format, deviation), group in groups.items():
        tensors |= _matrices(FORMATS[format], deviation, group)
    return ModelSource(path, metadata, tensors)


def shape_metadata(shape: Shape) -> dict[str, Value]:
    settings: Settings = {
        "block_count": shape.layers,
        "context_length": 131072,
        "embedding_length": shape.width,
        "feed_forward_length": shape.ffn_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500000.0,
        **shape.settings,
    }
    metadata: dict[str, Value] = {"general.architecture": shape.family}
    for key, value in settings.items():
        if isinstance(value, tuple):
            value = np.resize(np.array(value, bool if isinstance(value[0], bool) else np.int32), shape.layers)
        metadata[f"{shape.family}.{key}"] = value
    return metadata | _vocabulary(shape.vocabulary)


def random_blocks(
    format: Format, block_count: int, deviation: float, generator: np.random.Generator
) -> NDArray[np.uint8]:
    """Flat blocks whose weights lie around zero."""
    if not format.in_gguf:
        return scaled.random_blocks(format, block_count, deviation, generator)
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
    unit = [1.0]
    if format.has_minimum and format.bits > 1:  # Q1_0's minimum is its scale
        unit.append(-float(sample(1, 0).mean() / sample(0, 1).mean()))
    _set_factors(format, blocks, np.multiply(unit, deviation / sample(*unit).std()).tolist())
    if format.name in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL"):  # lopsided levels, so scales take both signs
        blocks[:, 1] ^= generator.integers(2, size=block_count, dtype=np.uint8) << 7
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
        at = _SCALE_OFFSETS.get(format.name, 0)
        blocks[:, at : at + halves.nbytes] = halves.view(np.uint8)


def _format_of(tensor: str, dimensions: tuple[int, ...], shape: Shape, mix: str) -> str:
    if always_f32(tensor, dimensions):
        return "F32"
    name = _mixed_format(tensor, shape, mix)
    return _FOR_ODD_WIDTHS.get(name, "Q8_0") if dimensions[-1] % FORMATS[name].block_weights else name


def _mixed_format(tensor: str, shape: Shape, mix: str) -> str:
    """The _M mixes follow llama-quantize, as does MXFP4 with experts. Others differ only in the output."""
    body = mix if mix in FORMATS else mix.removesuffix("_M")
    if not FORMATS[body].in_gguf:
        return body if tensor.startswith("blk.") else "BF16"
    if mix == "MXFP4" and shape.routed:
        return mix if "_exps" in tensor else "Q8_0"
    if tensor == ("token_embd.weight" if shape.tied else "output.weight"):
        return body if FORMATS[body].byte_count(256) >= 256 else "Q6_K"
    if mix != body and ("attn_v." in tensor or "ffn_down" in tensor):
        return "Q6_K" if favoured(int(tensor.split(".")[1]), shape.layers) else body
    return body


def _matrices(format: Format, deviation: float, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """Overlapping views of one buffer. A backend copies each as it repacks, so no step finds them cached."""
    generator = np.random.default_rng(format.ggml_type % 256)
    period = random_blocks(format, DISTINCT_BLOCKS, deviation, generator)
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
