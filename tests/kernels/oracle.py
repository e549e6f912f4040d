"""Random inputs, and float64 references that share no code with the kernels."""

import gguf
import ml_dtypes
import numpy as np

from puna.kernels.formats import FORMATS, Tensor

# The byte offset of each f16 in a block, and its size beside the first that keeps the weights centred.
HALVES = {
    "Q4_0": {0: 1},
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_0": {0: 1},
    "Q5_1": {0: 1, 2: -15.5},
    "Q8_0": {0: 1},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
    "TQ1_0": {52: 1},
    "TQ2_0": {64: 1},
}
WEIGHT_SIZE = 0.04


def random_tensor(name, rows, columns, seed=0):
    """Every bit pattern of codes and sub-scales occurs, under scales that vary in size and sign."""
    format = FORMATS[name]
    rng = np.random.default_rng([seed, format.ggml_type % 256, rows, columns])
    if not format.in_gguf:
        return random_scaled(format, rows, columns, rng)
    if not format.quantized:
        values = rng.standard_normal((rows, columns), np.float32) * np.float32(WEIGHT_SIZE)
        return Tensor(
            format,
            (rows, columns),
            gguf.quantize(values, gguf.GGMLQuantizationType[name]).view(np.uint8).ravel(),
        )
    count = rows * columns // format.block_weights
    blocks = rng.integers(0, 256, (count, format.block_bytes), np.uint8)

    def set_scales(scales, spread):
        for offset, ratio in HALVES.get(name, {0: 1}).items():
            halves = (scales * ratio * rng.uniform(1 - spread, 1 + spread, count)).astype(np.float16)
            if name == "MXFP4":
                blocks[:, 0] = 127 + np.rint(np.log2(np.abs(halves)))
            elif name == "NVFP4":
                four = np.abs(halves[:, None]) * rng.uniform(1 - 5 * spread, 1 + 5 * spread, (count, 4))
                blocks[:, :4] = gguf.quants.NVFP4.fp32_to_ue4m3(four)
            elif name == "IQ1_M":
                blocks[:, 49::2] &= 15
                blocks[:, 49::2] |= (halves.view(np.uint16)[:, None] >> [0, 4, 8, 12] << 4).astype(np.uint8)
            else:
                blocks[:, offset : offset + 2] = halves[:, None].view(np.uint8)

    set_scales(1.0, spread=0)
    unit = WEIGHT_SIZE / dequantize(name, blocks[:256]).std()
    set_scales(unit * rng.choice([-1, 1], count) * 2 ** rng.uniform(-1.5, 1, count), spread=0.1)
    return Tensor(format, (rows, columns), blocks.ravel())


def random_scaled(format, rows, columns, rng, size=WEIGHT_SIZE):
    """FP8, INT8 or HQQ, with scales that use every bit that they have."""
    blocks = rng.integers(0, 256, (rows * columns // format.block_weights, format.block_bytes), np.uint8)
    scales = size * rng.choice([-1, 1], len(blocks)) * 2 ** rng.uniform(-1.5, 1, len(blocks))
    if format.name == "FP8":
        blocks[blocks & 0x7F == 0x7F] -= 1  # NaN
    if format.has_minimum:
        zeros = (2**format.bits - 1) * rng.uniform(0.35, 0.65, len(blocks))
        blocks[:, :4] = np.float16([scales * 3.5 / 2**format.bits, zeros]).T.copy().view(np.uint8)
    else:
        blocks[:, :4] = np.float32(scales / 90)[:, None].view(np.uint8)
    return Tensor(format, (rows, columns), blocks.ravel())


def scaled_weights(format, data):
    blocks = data.reshape(-1, format.block_bytes)
    if not format.has_minimum:
        codes = blocks[:, 4:].view(ml_dtypes.float8_e4m3fn if format.name == "FP8" else np.int8)
        return codes.astype(np.float64) * blocks[:, :4].view(np.float32)
    bits = np.unpackbits(blocks[:, 4:], axis=1, bitorder="little")

    def plane(first, width):
        own = bits[:, first * format.block_weights :][:, : width * format.block_weights]
        by_word_byte_place = own.reshape(len(blocks), -1, 4, 8 // width, width) @ 2 ** np.arange(width)
        return by_word_byte_place.swapaxes(2, 3).reshape(len(blocks), -1) << first

    codes = plane(0, 2) + plane(2, 1) if format.bits == 3 else plane(0, format.bits)
    scales, zeros = blocks[:, :4].view(np.float16).T[..., None].astype(np.float64)
    return (codes - zeros) * scales


def random_rows(count, width, seed=0):
    """Rows of differing sizes, so that one row's scale does not suit another."""
    rng = np.random.default_rng([seed, count, width])
    return (rng.standard_normal((count, width)) * 2 ** rng.uniform(-1, 1, (count, 1))).astype(np.float32)


def dequantize(name, rows):
    if name not in ("Q1_0", "Q2_0"):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    blocks = rows.reshape(-1, 18)  # gguf lacks these two: an f16, then codes from the lowest bits up
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    levels = 2 * bits - 1 if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    return (blocks[:, :2].view(np.float16) * levels).reshape(len(rows), -1)


def weights(tensor):
    if not tensor.format.in_gguf:
        return scaled_weights(tensor.format, tensor.data).reshape(tensor.shape)
    return dequantize(tensor.format.name, tensor.data.reshape(tensor.shape[0], -1)).astype(np.float64)


def nmse(actual, expected):
    """NaN if `actual` holds any, which fails every comparison with a bound."""
    assert actual.shape == expected.shape
    return np.square(actual - expected).sum() / np.square(expected).sum()


def rms_norm(x, weight, epsilon):
    x = x.astype(np.float64)
    return x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + epsilon) * weight


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def float_levels(mantissa, least_exponent):
    """The function that rounds to a small float type, ties to even."""

    def nearest(x):
        exponents = np.maximum(np.frexp(x)[1] - 1, least_exponent)
        return np.ldexp(np.rint(np.ldexp(x, mantissa - exponents)), exponents - mantissa)

    return nearest


# The value to which a group's extreme is scaled, the range of the codes, and their rounding.
SCALED_CACHES = {
    "q8_0": (127, -127, 127, np.rint),
    "q4_0": (-8, -8, 7, np.rint),
    "e4m3": (448, -448, 448, float_levels(3, -6)),
    "e5m2": (448, -448, 448, float_levels(2, -14)),
}


def as_cached(heads, name):
    """What a cache of this type gives back."""
    if name == "f16":
        return heads.astype(np.float16).astype(np.float64)
    if name == "bf16":
        return float_levels(7, -126)(heads)
    peak, low, high, nearest = SCALED_CACHES[name]
    groups = heads.reshape(-1, 16 if heads.shape[-1] % 32 else 32)
    above, below = groups.max(axis=1, keepdims=True), groups.min(axis=1, keepdims=True)
    extremes = np.where(above >= -below, above, below if peak < 0 else -below)
    scales = (extremes / peak).astype(np.float16).astype(np.float64)
    codes = nearest(np.clip(groups / np.where(scales == 0, np.inf, scales), low, high))
    return (codes * scales).reshape(heads.shape)


def rotate(heads, attention, positions):
    turns = np.exp(1j * np.outer(positions, attention.frequencies))[:, None]
    return (np.ascontiguousarray(heads, np.float64).view(np.complex128) * turns).view(np.float64)


def attend(qkv, attention, count, causal=True):
    """The output for the last `count` rows of one whole sequence."""
    length, share = len(qkv), attention.heads // attention.kv_heads
    heads = qkv.astype(np.float64).reshape(length, -1, attention.head_size)
    rotated = rotate(heads, attention, np.arange(length))
    keys = as_cached(rotated[:, attention.heads : -attention.kv_heads], attention.key_type.name)
    values = as_cached(heads[:, -attention.kv_heads :], attention.value_type.name)
    ahead = np.arange(length) - np.arange(length - count, length)[:, None]
    hidden = (causal & (ahead > 0)) | (np.abs(ahead) >= (attention.window or length))
    outputs = []
    for head in range(attention.heads):
        scores = rotated[-count:, head] @ keys[:, head // share].T * attention.scale
        if attention.softcap:
            scores = attention.softcap * np.tanh(scores / attention.softcap)
        if attention.slopes:
            scores -= attention.slopes[head] * np.abs(ahead)
        scores[hidden] = -np.inf
        top = scores.max(axis=1, keepdims=True)
        odds, sink = np.exp(scores - top), np.exp(attention.sinks[head] - top) if attention.sinks else 0
        outputs.append(odds / (odds.sum(axis=1, keepdims=True) + sink) @ values[:, head // share])
    return np.hstack(outputs)
