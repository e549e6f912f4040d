"""Whole tiny models against float64, on each backend."""

from functools import cache

import numpy as np
import pytest

from puna.engine.hold import Feed, chunked
from puna.engine.pages import pages_for
from puna.errors import OutOfMemoryError
from puna.kernels.formats import FORMATS
from puna.kernels.step import Span
from tests.kernels.harness import same_bits
from tests.kernels.oracle import nmse
from tests.tiny_model import (
    AWKWARD,
    SHAPE,
    all_logits,
    random_tokens,
    read_logits,
    reference_logits,
    runner_for,
    tiny_source,
    vector,
)

FLOAT_BOUND = 1e-4
TOKENS = random_tokens(150)
COMMON = [
    "F32",
    "F16",
    "BF16",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
]
MODELS = {
    "F16": (["F16"], SHAPE),
    "floats": (["BF16", "F32", "F16"], AWKWARD),
    "Q4_K_M": (["Q4_K", "Q6_K", *["Q4_K", "Q4_K", "Q6_K", "Q4_K", "Q4_K", "Q4_K", "Q6_K"] * 2], SHAPE),
    "common formats": (COMMON, SHAPE),
    "awkward": (["Q8_0", "Q5_0", "Q4_1", "Q4_0"], AWKWARD),
}


def bound(formats, shape):
    """With int8 activations each matmul may add 2e-4, and a token passes four a layer and the output."""
    quantized = any(FORMATS[name].quantized for name in formats)
    return 2e-4 * (4 * shape.layers + 1) if quantized else FLOAT_BOUND


@cache
def expected(name):
    return reference_logits(tiny_source(*MODELS[name]), TOKENS, MODELS[name][1])


@pytest.mark.parametrize("step_tokens", [150, 37, 1], ids=["whole", "chunked", "singly"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_float64(backend, name, step_tokens):
    logits = all_logits(runner_for(tiny_source(*MODELS[name]), backend), TOKENS, step_tokens)
    assert nmse(logits, expected(name)) < bound(*MODELS[name])


@pytest.mark.parametrize("step_tokens", [150, 1], ids=["whole", "singly"])
def test_the_other_formats(backend, step_tokens):
    others = [name for name in FORMATS if name not in COMMON]
    source = tiny_source(others)
    logits = all_logits(runner_for(source, backend), TOKENS, step_tokens)
    assert nmse(logits, reference_logits(source, TOKENS)) < bound(others, SHAPE)


def test_steps_without_logits_still_fill_the_cache(backend):
    runner = runner_for(tiny_source(), backend)
    steps = list(chunked([Feed(runner.cache.hold(), TOKENS, 2)], 37))
    assert [step[0].logits for step in steps] == [0, 0, 0, 0, 2]
    logits = np.vstack([read_logits(runner, step) for step in steps])
    assert nmse(logits, expected("F16")[-2:]) < FLOAT_BOUND


PLAIN = 10000.0 ** (-np.arange(32) / 32)
DIVISORS = np.linspace(1, 8, 32, dtype=np.float32)
ROTATIONS = {
    "base": ({"llama.rope.freq_base": 500.0}, {}, 500.0 ** (-np.arange(32) / 32)),
    "llama 3": ({}, {"rope_freqs.weight": vector(DIVISORS)}, PLAIN / DIVISORS),
    "linear": ({"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}, {}, PLAIN / 4),
    "partial": ({"llama.rope.dimension_count": 16}, {}, np.pad(10000.0 ** (-np.arange(8) / 8), (0, 24))),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotary_settings(backend, name):
    metadata, tensors, frequencies = ROTATIONS[name]
    source = tiny_source(metadata=metadata, tensors=tensors)
    reference = reference_logits(source, TOKENS, frequencies=frequencies)
    assert nmse(expected("F16"), reference) > 100 * FLOAT_BOUND  # ignoring the setting would show
    assert nmse(all_logits(runner_for(source, backend), TOKENS, 150), reference) < FLOAT_BOUND


def ragged_logits(runner, texts, pages):
    """Prompts of unequal length beside sequences that generate; then all generate."""
    tables = [[pages.pop() for _ in range(pages_for(len(text)))] for text in texts]
    done, rows = [0] * len(texts), [[] for _ in texts]
    for counts in (63, 1, 5, 0), (1, 1, 70, 2), (1, 30, 1, 1), (1, 1, 1, 1), (1, 0, 1, 1):
        spans = {
            i: Span(texts[i][done[i] : done[i] + count], done[i], tables[i], min(count, 2))
            for i, count in enumerate(counts)
            if count
        }
        logits = iter(read_logits(runner, list(spans.values())))
        for i, span in spans.items():
            done[i] += len(span.tokens)
            rows[i] += [(position, next(logits)) for position in range(done[i] - span.logits, done[i])]
    return rows


@pytest.mark.parametrize("name", ["F16", "Q4_K_M"])
def test_ragged_batches_on_any_pages(backend, name):
    source = tiny_source(*MODELS[name])
    runner, texts = runner_for(source, backend), [random_tokens(80, seed) for seed in range(4)]
    pages = runner.cache.take(runner.cache.full, 20)
    ordered = ragged_logits(runner, texts, pages[:])
    shuffled = ragged_logits(runner, texts, np.random.default_rng(0).permutation(pages).tolist())
    for text, rows, again in zip(texts, ordered, shuffled, strict=True):
        positions, logits = zip(*rows, strict=True)
        assert nmse(np.array(logits), reference_logits(source, text)[list(positions)]) < bound(*MODELS[name])
        assert same_bits(np.array(logits), np.array([row for _, row in again]))


def test_a_tied_embedding_is_loaded_once(backend):
    decoder = runner_for(tiny_source(shape=AWKWARD), backend).decoder
    assert decoder.output.matrix is decoder.embedding.table


def test_too_little_memory_is_found_before_loading(backend, monkeypatch):
    monkeypatch.setattr(backend, "name", "CUDA")
    monkeypatch.setattr(backend, "free_bytes", lambda: 2**20)
    monkeypatch.setattr(backend, "load_matrix", None)
    with pytest.raises(OutOfMemoryError, match=r"weights of tiny.gguf: 3 MiB needed, 1 MiB free"):
        runner_for(tiny_source(), backend)
