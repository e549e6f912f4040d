"""Attention's features and cache types on each instruction set, and the plan's use of windows."""

from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

from puna.kernels.cpu.attention import Features, Heads, append, attend
from puna.kernels.cpu.attention_plan import MOST_PARTS, most_tasks, plan
from puna.kernels.cpu.builder import FloatRows
from puna.kernels.cpu.compiler import Compiler, build_object
from puna.kernels.cpu.elementary import tanh
from puna.kernels.cpu.isa import ISAS
from puna.kernels.formats.cache import CACHE_TYPES
from puna.kernels.step import PAGE_TOKENS, Span, StepShape
from tests.kernels.oracle import as_cached
from tests.kernels.test_attention import Layer, geometry
from tests.kernels.test_attention_features import FEATURES, cached_as, off_the_rounding_edges
from tests.kernels.test_cpu_isas import forced

__all__ = ["forced"]

MIXED = [("q4_0", "e4m3", 64), ("e5m2", "q4_0", 80), ("q8_0", "bf16", 32)]
"""Every type but f16, and both sizes of group."""


def test_all_features_together(forced):
    """The window is long enough for its pages to be split among tasks, of which one counts the sinks."""
    attention = replace(geometry(6, 2, 48), **FEATURES["all"] | {"window": 600})
    layer = Layer(forced, attention, bidirectional={"b"})
    layer.check(a=800, b=70)
    layer.check(a=1, b=3)


@pytest.mark.parametrize(("keys", "values", "head_size"), MIXED)
def test_cache_types(forced, keys, values, head_size):
    layer = Layer(forced, cached_as(geometry(4, 2, head_size), keys, values))
    for start, count in (0, 150), (150, 3):
        layer.check(a=off_the_rounding_edges(layer, start, count))


@pytest.mark.parametrize("name", [name for name, kind in CACHE_TYPES.items() if kind.peak])
def test_ties_round_to_even_and_opposite_extremes_saturate(forced, name):
    """Each group has a scale of exactly 1. Multiples of these steps include the ties between all codes."""
    peak = CACHE_TYPES[name].peak
    steps = 2.0 ** np.arange(-17, 5)
    wanted = np.outer(np.arange(-30, 30), steps).T.clip(-abs(peak), abs(peak)).reshape(-1, 30)
    groups = np.hstack([wanted.clip(max=7.5 if peak < 0 else peak), np.full((len(wanted), 2), [peak, 0])])
    groups = np.vstack([groups, [8, -8] * 16])
    layer = Layer(forced, cached_as(replace(geometry(1, 1, 32), window=1), "f16", name))
    rows = np.float32(np.hstack([np.zeros((len(groups), 64)), groups]))
    np.testing.assert_array_equal(layer.run({"a": rows}), as_cached(groups, name))


def test_the_largest_head_with_features_and_a_scaled_cache(forced):
    layer = Layer(forced, cached_as(replace(geometry(6, 1, 512), **FEATURES["all"]), "q8_0", "q4_0"))
    for start, count in (0, 300), (300, 1):
        layer.check(a=off_the_rounding_edges(layer, start, count))


@pytest.mark.parametrize(
    ("triple", "name"),
    [
        ("x86_64-unknown-linux-gnu", "avx512-vnni"),
        ("x86_64-pc-windows-msvc", "avx-vnni"),
        ("arm64-apple-darwin", "arm-dotprod"),
    ],
)
def test_features_and_cache_types_compile_for_other_machines(triple, name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for keys, values, head_size in MIXED:
        heads = Heads(2, 2, head_size, CACHE_TYPES[keys], CACHE_TYPES[values])
        for kernel in (append, heads), (attend, heads, 0.125, 2, Features(100, 30.0, True, True)):
            assert b"the_kernel" in build_object(triple, ISAS[name], "the_kernel", *kernel)


def apply_tanh(b, isa, *, x: FloatRows):
    with b.loop(0, x.stride_bytes // 4, 4) as at:
        x[0][at] = tanh((x[0] + at).load(4))


def test_tanh_is_accurate_at_every_size():
    sizes = [0, *np.geomspace(1e-12, 1e3, 20_000), np.inf]
    x = np.float32([[*sizes, *np.negative(sizes), *[np.nan] * 4]])
    expected, compiler = np.tanh(np.float64(x)), Compiler(ISAS["generic"])
    compiler.kernel(apply_tanh).run(x=x)
    np.testing.assert_allclose(x, expected, rtol=1e-6)


@pytest.mark.parametrize("window", [0, 1, 64, 65, 1500])
def test_a_block_visits_the_pages_that_its_queries_see_and_no_others(window):
    rng = np.random.default_rng(window)
    for _ in range(20):
        step, seen = [], []
        for _ in range(rng.integers(1, 6)):
            count, start = rng.choice([1, 5, 200]), int(rng.choice([0, 63, 700, 9000]))
            keys, causal = np.arange(start + count), rng.random() < 0.5
            step.append(Span([0] * count, start, range(len(keys) // PAGE_TOKENS + 1), 1, causal))
            for query in keys[start:]:
                visible = (abs(keys - query) < (window or np.inf)) & ((keys <= query) | (not causal))
                seen.append(set(np.unique(keys[visible] // PAGE_TOKENS)))
        tasks, _ = plan(step, 4, window)
        assert len(tasks) <= most_tasks(StepShape.of(step), 4)
        assert max(task.part for task in tasks) < MOST_PARTS
        leaders = sorted(task for task in tasks if task.leads)
        assert [t for task in leaders for t in range(task.token, task.token + task.tokens)] == [
            *range(len(seen))
        ]
        for leader in leaders:
            parts = [task for task in tasks if task.token == leader.token]
            visited = sorted(page for task in parts for page in range(task.first_page, task.end_page))
            assert visited == sorted(set().union(*seen[leader.token : leader.token + leader.tokens]))


def test_work_is_divided_by_the_keys_in_the_window():
    step = [Span([0], 32767, range(512), 1), Span([0], 2047, range(512, 544), 1)]
    tasks, _ = plan(step, share=4, window=2048)
    deep, shallow = ([task.pages for task in tasks if task.token == token] for token in (0, 1))
    assert deep == shallow
    assert len(deep) > 1 and sum(deep) == 2048 // PAGE_TOKENS
