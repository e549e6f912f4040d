"""Tiny seeded models, and their logits in float64 by code that shares nothing with the decoder."""

from itertools import cycle
from pathlib import Path

import numpy as np

from puna.engine.hold import Feed, chunked
from puna.engine.model import Model
from puna.engine.runner import Runner
from puna.kernels.formats import FORMATS, Tensor
from puna.models.architectures import describe
from puna.models.conversion.to_gguf import convert
from puna.models.loader import load_decoder
from puna.models.random_weights import Shape, shape_metadata
from puna.models.source import ModelSource
from puna.models.tokenizer import Tokenizer
from tests.kernels import oracle

SHAPE = Shape(2, width=256, ffn_width=512, heads=4, kv_heads=2, head_size=64, vocabulary=515, tied=False)
AWKWARD = Shape(3, width=160, ffn_width=224, heads=6, kv_heads=2, head_size=48, vocabulary=301, tied=True)


def vector(values):
    return Tensor(FORMATS["F32"], (len(values),), np.asarray(values, np.float32).view(np.uint8))


def tiny_source(formats=("F16",), shape=SHAPE, metadata=None, tensors=None):
    """The matrices take `formats` in turn. None in `metadata` or `tensors` removes an entry."""
    rng, formats = np.random.default_rng(0), cycle(formats)
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    matrices = dict.fromkeys(["token_embd"] + ["output"] * (not shape.tied), (shape.vocabulary, shape.width))
    norms = ["output_norm"]
    for block in (f"blk.{index}" for index in range(shape.layers)):
        norms += [f"{block}.attn_norm", f"{block}.ffn_norm"]
        matrices |= {
            f"{block}.attn_q": (queries, shape.width),
            f"{block}.attn_k": (keys, shape.width),
            f"{block}.attn_v": (keys, shape.width),
            f"{block}.attn_output": (shape.width, queries),
            f"{block}.ffn_gate": (shape.ffn_width, shape.width),
            f"{block}.ffn_up": (shape.ffn_width, shape.width),
            f"{block}.ffn_down": (shape.width, shape.ffn_width),
        }
    weights = {f"{name}.weight": vector(rng.uniform(0.8, 2, shape.width)) for name in norms}
    for seed, (name, size) in enumerate(matrices.items()):
        weights[f"{name}.weight"] = oracle.random_tensor(next(formats), *size, seed)
    settings = shape_metadata(shape) | {"llama.context_length": 1024, "llama.rope.freq_base": 10000.0}
    return ModelSource(Path("tiny.gguf"), _changed(settings, metadata), _changed(weights, tensors))


def _changed(entries, changes):
    return {key: value for key, value in (entries | (changes or {})).items() if value is not None}


def write_tiny(path, **changes):
    convert(tiny_source(**changes), path, None)
    return path


def runner_for(source, backend):
    return Runner(load_decoder(source, describe(source), backend), backend)


def model_for(source, backend, step_tokens=512):
    """Not to be closed, since the backend is shared."""
    return Model(source, Tokenizer(source), runner_for(source, backend), step_tokens)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 299, count).tolist()


def read_logits(runner, step):
    rows, count = runner.forward(step), sum(span.logits for span in step)
    return runner.backend.read(rows.first(count)).copy() if count else np.empty((0, rows.width), np.float32)


def all_logits(runner, tokens, step_tokens):
    with runner.cache.hold() as hold:
        steps = chunked([Feed(hold, tokens, len(tokens))], step_tokens)
        return np.vstack([read_logits(runner, step) for step in steps])


def reference_logits(source, tokens, shape=SHAPE, frequencies=None):
    size, count = shape.head_size, len(tokens)
    frequencies = 10000.0 ** (-np.arange(size // 2) * 2 / size) if frequencies is None else frequencies
    turns = np.exp(1j * np.arange(count)[:, None] * frequencies)
    future = np.triu(np.full((count, count), -np.inf), 1)

    def times(x, name):
        return x @ oracle.weights(source.tensors[f"{name}.weight"]).T

    def norm(x, name):
        return oracle.rms_norm(x, source.tensors[f"{name}.weight"].data.view(np.float32), 1e-5)

    def heads(x):
        x = np.ascontiguousarray(x.reshape(count, -1, size).swapaxes(0, 1))
        return np.repeat(x, shape.heads // len(x), axis=0)

    def rotate(x):
        return (x.view(np.complex128) * turns).view(np.float64)

    x = oracle.weights(source.tensors["token_embd.weight"])[tokens]
    for block in (f"blk.{index}" for index in range(shape.layers)):
        q, k, v = (heads(times(norm(x, f"{block}.attn_norm"), f"{block}.attn_{part}")) for part in "qkv")
        odds = np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(size) + future)
        attended = (odds / odds.sum(axis=2, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1)
        x = x + times(attended, f"{block}.attn_output")
        gate, up = (times(norm(x, f"{block}.ffn_norm"), f"{block}.ffn_{part}") for part in ("gate", "up"))
        x = x + times(oracle.silu(gate) * up, f"{block}.ffn_down")
    return times(norm(x, "output_norm"), "token_embd" if shape.tied else "output")
