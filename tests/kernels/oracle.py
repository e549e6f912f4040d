"""Random inputs, and float64 references that share no code with the kernels."""

import gguf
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
}
WEIGHT_SIZE = 0.04


def random_tensor(name, rows, columns, seed=0):
    """Every bit pattern of codes and sub-scales occurs, under scales that vary in size and sign."""
    format = FORMATS[name]
    kind = gguf.GGMLQuantizationType(format.ggml_type)
    rng = np.random.default_rng([seed, format.ggml_type, rows, columns])
    if not format.quantized:
        values = rng.standard_normal((rows, columns), np.float32) * np.float32(WEIGHT_SIZE)
        return Tensor(format, (rows, columns), gguf.quantize(values, kind).view(np.uint8).ravel())
    count = rows * columns // format.block_weights
    blocks = rng.integers(0, 256, (count, format.block_bytes), np.uint8)

    def set_scales(scales, spread):
        for offset, ratio in HALVES[name].items():
            halves = (scales * ratio * rng.uniform(1 - spread, 1 + spread, count)).astype(np.float16)
            blocks[:, offset : offset + 2] = halves[:, None].view(np.uint8)

    set_scales(1.0, spread=0)
    unit = WEIGHT_SIZE / gguf.dequantize(blocks[:256], kind).std()
    set_scales(unit * rng.choice([-1, 1], count) * 2 ** rng.uniform(-1.5, 1, count), spread=0.1)
    return Tensor(format, (rows, columns), blocks.ravel())


def random_rows(count, width, seed=0):
    """Rows of differing sizes, so that one row's scale does not suit another."""
    rng = np.random.default_rng([seed, count, width])
    return (rng.standard_normal((count, width)) * 2 ** rng.uniform(-1, 1, (count, 1))).astype(np.float32)


def weights(tensor):
    kind = gguf.GGMLQuantizationType(tensor.format.ggml_type)
    return gguf.dequantize(tensor.data.reshape(tensor.shape[0], -1), kind).astype(np.float64)


def nmse(actual, expected):
    """NaN if `actual` holds any, which fails every comparison with a bound."""
    assert actual.shape == expected.shape
    return np.square(actual - expected).sum() / np.square(expected).sum()


def rms_norm(x, weight, epsilon):
    x = x.astype(np.float64)
    return x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + epsilon) * weight


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def attend(qkv, attention, count):
    """The output for the last `count` rows of one whole sequence, with keys and values held as f16."""
    length, share = len(qkv), attention.heads // attention.kv_heads
    heads = qkv.astype(np.float64).reshape(length, -1, attention.head_size)
    turns = np.exp(1j * np.outer(np.arange(length), attention.frequencies))[:, None]
    rotated = (heads.view(np.complex128) * turns).view(np.float64)
    keys = rotated[:, attention.heads : -attention.kv_heads].astype(np.float16).astype(np.float64)
    values = heads[:, -attention.kv_heads :].astype(np.float16).astype(np.float64)
    future = np.arange(length) > np.arange(length - count, length)[:, None]
    outputs = []
    for head in range(attention.heads):
        scores = rotated[-count:, head] @ keys[:, head // share].T * attention.scale
        scores[future] = -np.inf
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        outputs.append(odds / odds.sum(axis=1, keepdims=True) @ values[:, head // share])
    return np.hstack(outputs)


def candidates(logits, draw, slack=0.0):
    """The ids that survive the cuts, best first, and their logits. `slack` widens top-p and min-p."""
    logits = logits.copy()
    for token, bias in draw.biases.items():
        logits[token] += np.float32(bias)
    ids = np.argsort(-logits, kind="stable")[: draw.top_k if draw.top_k > 0 else None]
    ranked = logits[ids].astype(np.float64)
    odds = np.exp(ranked - ranked[0])
    keep = (ranked > -np.inf) & (odds >= draw.min_p * (1 - slack))
    if draw.top_p < 1:
        keep &= (np.cumsum(odds) - odds) / odds.sum() < draw.top_p + slack
    keep[0] = True
    return ids[keep], ranked[keep]


def gumbel_noise(key, ids):
    z = np.uint64(key) + ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return -np.log(-np.log(((z >> np.uint64(41)) + 0.5) / 2**23))


def winners(logits, draw):
    """The token that `draw` picks, and any that f32 rounding could put in its place."""
    found = set()
    for slack in -2e-5, 0.0, 2e-5:
        ids, ranked = candidates(logits, draw, slack)
        if draw.temperature <= 0:
            return {int(ids[0])}
        scores = ranked / draw.temperature + gumbel_noise(draw.key, ids)
        found.update(ids[scores >= scores.max() - 1e-3].tolist())
    return found
