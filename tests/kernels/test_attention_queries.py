"""Head norms, amplitude, sharpening, layers that share a cache, and page tables for windows."""

from dataclasses import replace

import numpy as np
import pytest

from puna.kernels.operands import Norm
from puna.kernels.step import PAGE_TOKENS, Span, first_page_read
from tests.kernels.block_oracle import normalize
from tests.kernels.harness import record, room_for, upload, vector
from tests.kernels.oracle import attend, nmse
from tests.kernels.test_attention import BOUND, geometry

STEPS = [{"a": 200, "b": 3}, {"a": 1}, {"b": 1, "a": 1}, {"a": 5}, {"b": 41, "a": 130}, {"a": 1, "b": 1}]
PAGES = 16
"""For each sequence. The page after them all holds NaN."""


def partly_turning(attention, pairs):
    return replace(
        attention, frequencies=attention.frequencies[:pairs] + (0.0,) * (attention.head_size // 2 - pairs)
    )


def prepared(rows, attention, norm_weights):
    """The rows of a sequence, as plain attention has to see them."""
    heads = np.float64(rows).reshape(len(rows), -1, attention.head_size)
    queries, keys = heads[:, : attention.heads], heads[:, attention.heads : -attention.kv_heads]
    for part, weight in zip((queries, keys), norm_weights, strict=False):
        part[:] = normalize(part, weight, 1e-2)
    heads[:, : -attention.kv_heads, : 2 * np.count_nonzero(attention.frequencies)] *= attention.amplitude
    periods = np.arange(len(rows)) // attention.sharpening_period
    queries *= 1 + attention.sharpening * np.log(1 + periods)[:, None, None]
    return heads.reshape(len(rows), -1)


def span_of(attention, index, start, count):
    """With a window, `pages` and the early entries of its own table name the page of NaN."""
    table = [index + 2 * page for page in range(-(-(start + count) // PAGE_TOKENS))]
    if not attention.window:
        return Span([0] * count, start, table, 1)
    unread = first_page_read(start, attention.window)
    return Span(
        [0] * count, start, [2 * PAGES] * len(table), 1, window_pages=[2 * PAGES] * unread + table[unread:]
    )


def check(backend, attention, normed=False, shared=False, steps=STEPS):
    """If `shared`, a second layer brings other queries to the same cache."""
    rng, size, query_width = (
        np.random.default_rng(0),
        attention.head_size,
        attention.heads * attention.head_size,
    )
    norm_weights = [rng.uniform(0.5, 1.5, size) for _ in range(2 * normed)]
    norms = tuple(Norm(vector(backend, weight), 1e-2) for weight in norm_weights) or None
    width = query_width + 2 * attention.kv_heads * size
    cache = backend.grow(None, (2 * PAGES + 1) * attention.page_bytes)
    history = {name: np.zeros((0, width), np.float32) for name in "ab"}
    for counts in steps:
        step = [span_of(attention, "ab".index(name), len(history[name]), n) for name, n in counts.items()]
        room = room_for(backend, step)
        for name, count in counts.items():
            history[name] = np.vstack([history[name], rng.standard_normal((count, width), np.float32)])
        for layer in [attention, replace(attention, appends=False)][: 1 + shared]:
            rows = np.vstack([history[name][-count:] for name, count in counts.items()])
            qkv = upload(backend, rows if layer.appends else rows[:, :query_width], room.tokens)
            out = backend.rows(room.tokens, query_width)
            record(backend, room, "attend", out, qkv, layer, cache, norms).replay(step)
            parts = np.split(backend.read(out.first(len(rows))), np.cumsum([*counts.values()])[:-1])
            for name, part in zip(counts, parts, strict=True):
                assert (
                    nmse(part, attend(prepared(history[name], layer, norm_weights), layer, len(part))) < BOUND
                )
                history[name][-len(part) :, :query_width] *= -1


@pytest.mark.parametrize("shape", [(8, 2, 128), (3, 1, 80), (4, 2, 512)], ids=str)
def test_head_norms(backend, shape):
    check(backend, geometry(*shape), normed=True)


@pytest.mark.parametrize("pairs", [32, 12])
def test_amplitude_scales_only_the_pairs_that_turn(backend, pairs):
    check(backend, replace(partly_turning(geometry(6, 2, 64), pairs), amplitude=1.35))


def test_sharpening_grows_by_periods(backend):
    check(backend, replace(geometry(6, 2, 64), sharpening=0.4, sharpening_period=67))


@pytest.mark.parametrize("normed", [False, True])
def test_a_layer_attends_to_what_another_appended(backend, normed):
    check(backend, geometry(8, 2, 128), normed, shared=True)


@pytest.mark.parametrize("window", [37, 128, 300])
def test_a_window_reads_its_own_table_and_no_early_page(backend, window):
    steps = [{"a": 500, "b": 3}, {"b": 252, "a": 11}, *[{"b": 1, "a": 1}] * 2, {"a": 5}, {"a": 200, "b": 1}]
    check(backend, replace(geometry(6, 2, 64), window=window), steps=steps)


def test_all_at_once(backend):
    changes = {"window": 37, "amplitude": 0.8, "sharpening": 0.2, "sharpening_period": 50, "softcap": 3.0}
    check(backend, replace(partly_turning(geometry(6, 2, 64), 8), **changes), normed=True, shared=True)
