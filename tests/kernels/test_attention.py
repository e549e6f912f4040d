from dataclasses import replace

import numpy as np
import pytest

from puna.kernels.operands import Attention
from puna.kernels.step import PAGE_TOKENS, Span
from tests.kernels.harness import record, room_for, same_bits
from tests.kernels.oracle import attend, nmse

BOUND = 1e-5


def geometry(heads, kv_heads, head_size):
    frequencies = 10000.0 ** -(np.arange(0, head_size, 2) / head_size)
    return Attention(heads, kv_heads, head_size, head_size**-0.5, tuple(frequencies.tolist()))


class Layer:
    """One attention layer with its cache, and the rows that each sequence has brought so far."""

    def __init__(self, backend, attention, pages=32, page_seed=0, bidirectional=()):
        self.backend, self.attention = backend, attention
        self.width = (attention.heads + 2 * attention.kv_heads) * attention.head_size
        self.rng, self.bidirectional = np.random.default_rng(0), bidirectional
        self.history, self.tables, self.records = {}, {}, {}
        self.cache = backend.grow(None, pages * attention.page_bytes)
        self.free = np.random.default_rng(page_seed).permutation(pages).tolist()

    @property
    def bound(self):
        return 5e-5 if "bf16" in (self.attention.key_type.name, self.attention.value_type.name) else BOUND

    def grow(self, old_pages, pages):
        self.cache = self.backend.grow(self.cache, pages * self.attention.page_bytes)
        self.free += range(old_pages, pages)
        self.records.clear()

    def fresh_rows(self, count):
        return self.rng.standard_normal((count, self.width), np.float32)

    def run(self, rows_by_sequence):
        step = []
        for sequence, rows in rows_by_sequence.items():
            before = self.history.get(sequence, rows[:0])
            self.history[sequence] = np.vstack([before, rows])
            table = self.tables.setdefault(sequence, [])
            while len(table) * PAGE_TOKENS < len(before) + len(rows):
                table.append(self.free.pop())
            step.append(
                Span([0] * len(rows), len(before), list(table), 1, sequence not in self.bidirectional)
            )
        room = room_for(self.backend, step)
        if room not in self.records:
            qkv = self.backend.rows(room.tokens, self.width)
            out = self.backend.rows(room.tokens, self.attention.heads * self.attention.head_size)
            replayed = record(self.backend, room, "attend", out, qkv, self.attention, self.cache)
            self.records[room] = replayed, qkv, out
        replayed, qkv, out = self.records[room]
        rows = np.vstack(list(rows_by_sequence.values()))
        self.backend.write(qkv.first(len(rows)), rows)
        replayed.replay(step)
        return self.backend.read(out.first(len(rows)))

    def check(self, **brought):
        """Run a step in which each named sequence brings these rows, or this many random ones."""
        rows = {name: self.fresh_rows(n) if isinstance(n, int) else n for name, n in brought.items()}
        actual = self.run(rows)
        ends = np.cumsum([len(new) for new in rows.values()])
        for name, part in zip(rows, np.split(actual, ends[:-1]), strict=True):
            expected = attend(self.history[name], self.attention, len(part), name not in self.bidirectional)
            assert nmse(part, expected) < self.bound
        return actual


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [
        (2, 2, 16),
        (4, 4, 32),
        (9, 3, 64),
        (8, 2, 80),
        (3, 3, 96),
        (7, 1, 112),
        (8, 2, 128),
        (16, 2, 128),
        (4, 1, 256),
        (20, 1, 64),
        (2, 1, 192),
        (4, 2, 320),
        (4, 1, 512),
    ],
)
def test_a_prompt_and_then_generation(backend, heads, kv_heads, head_size):
    layer = Layer(backend, geometry(heads, kv_heads, head_size))
    for count in 126, 1, 1, 1, 3, 1:
        layer.check(a=count)


def test_generation_from_an_empty_cache(backend):
    layer = Layer(backend, geometry(9, 3, 64))
    for _ in range(67):
        layer.check(a=1)


@pytest.mark.parametrize("chunks", [[64, 64, 64], [1, 62, 2, 130, 5], [17] * 6, [300, 213]], ids=str)
def test_a_prompt_in_chunks(backend, chunks):
    layer = Layer(backend, geometry(8, 2, 128))
    for count in chunks:
        layer.check(a=count)


@pytest.mark.parametrize("shape", [(9, 3, 64), (8, 2, 128)], ids=str)
def test_ragged_batches_mix_prompts_and_generation(backend, shape):
    layer = Layer(backend, geometry(*shape))
    layer.check(a=200, b=1, c=63)
    layer.check(c=1, a=1, d=70, b=2)
    layer.check(a=1, b=1, c=1, d=1, e=1)
    layer.check(d=1, f=129, a=33)
    layer.check(f=1, b=1, a=1)


def test_many_sequences_generate_together(backend):
    layer = Layer(backend, geometry(9, 3, 64), pages=100)
    layer.check(**{f"s{i}": 1 + 3 * i for i in range(37)})
    layer.check(**{f"s{i}": 1 for i in range(37)})


@pytest.mark.parametrize(("shape", "length"), [((4, 1, 256), 2047), ((9, 3, 64), 5000)], ids=str)
def test_a_long_context_is_split_and_merged(backend, shape, length):
    layer = Layer(backend, geometry(*shape), pages=90)
    for start in range(0, length, 512):
        layer.run({"long": layer.fresh_rows(min(512, length - start))})
    layer.check(long=1)
    layer.check(long=1)
    layer.check(short=1, long=1)
    layer.check(long=5)
    layer.check(long=70, short=1)


def test_the_order_of_pages_changes_no_bit(backend):
    outputs = []
    for page_seed in range(3):
        layer = Layer(backend, geometry(9, 3, 64), page_seed=page_seed)
        outputs.append(np.vstack([layer.check(a=700, b=90), layer.check(a=1, b=1), layer.check(a=1)]))
    assert same_bits(outputs[0], outputs[1])
    assert same_bits(outputs[0], outputs[2])


def test_a_grown_cache_keeps_its_contents(backend):
    layer = Layer(backend, geometry(9, 3, 64), pages=2)
    layer.check(a=128)
    layer.grow(2, 3)
    layer.check(a=1)
    layer.grow(3, 700)
    layer.check(a=200)


def test_what_a_page_held_before_does_not_matter(backend):
    layer = Layer(backend, geometry(9, 3, 64), pages=2)
    layer.run({"old": np.full((128, layer.width), np.nan, np.float32)})
    layer.free = layer.tables.pop("old")
    for count in 5, 1, 70, 1:
        layer.check(new=count)


def test_large_values_do_not_overflow_the_sums(backend):
    layer = Layer(backend, geometry(9, 3, 64))
    for count in 1500, 1:
        rows = layer.fresh_rows(count) / 8
        rows[:, -3 * 64 :] = layer.rng.uniform(3e4, 6e4, (count, 3 * 64))
        layer.check(a=rows)


@pytest.mark.parametrize("slope", [-1, 1])
def test_scores_that_span_more_than_the_range_of_exp(backend, slope):
    """Element 62 does not turn, and adds a score that follows the key's position, from 0 to about 190."""
    attention = geometry(9, 3, 64)
    layer = Layer(backend, replace(attention, frequencies=(*attention.frequencies[:-1], 0.0)))
    rows = layer.fresh_rows(384).reshape(384, 15, 64)
    rows[:, :9, 62] = 8
    rows[:, 9:12, 62] = slope * np.arange(384)[:, None] / 2
    for part in np.split(rows.reshape(384, -1), [300, 383]):
        layer.check(a=part)


@pytest.mark.parametrize("count", [1, 40])
def test_nan_in_a_key_reaches_its_sequence_and_no_other(backend, count):
    layer = Layer(backend, geometry(9, 3, 64))
    spoiled = layer.fresh_rows(100)
    spoiled[70, 9 * 64] = np.nan
    layer.run({"a": spoiled, "b": layer.fresh_rows(30)})
    actual = layer.run({"a": layer.fresh_rows(count), "b": layer.fresh_rows(count)})
    assert np.isnan(actual[:count, : 3 * 64]).all()
    assert nmse(actual[count:], attend(layer.history["b"], layer.attention, count)) < BOUND
