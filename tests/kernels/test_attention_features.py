"""Windows, caps, biases, sinks, bidirectional sequences and the cache types."""

from dataclasses import replace

import numpy as np
import pytest

from puna.kernels.formats.cache import CACHE_TYPES
from tests.kernels.oracle import as_cached, attend, nmse, rotate
from tests.kernels.test_attention import Layer, geometry

SLOPES = tuple(2 ** -np.linspace(1, 8, 6))
SINKS = (-3.0, 0.0, 2.0, 5.0, 9.0, -40.0)
FEATURES = {
    "window-1": {"window": 1},
    "window-37": {"window": 37},
    "window-700": {"window": 700},
    "softcap-1.5": {"softcap": 1.5},
    "softcap-50": {"softcap": 50.0},
    "alibi": {"slopes": SLOPES},
    "sinks": {"sinks": SINKS},
    "all": {"window": 200, "softcap": 3.0, "slopes": SLOPES, "sinks": SINKS},
}
PAIRS = [(name, name) for name in CACHE_TYPES if name != "f16"] + [("q8_0", "f16"), ("f16", "q4_0")]


def cached_as(attention, keys, values):
    return replace(attention, key_type=CACHE_TYPES[keys], value_type=CACHE_TYPES[values])


def typed_layer(backend, attention, keys, values):
    if "bf16" in (keys, values) and "2060" in backend.description:
        pytest.skip("Turing has no bf16")
    return Layer(backend, cached_as(attention, keys, values))


@pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)
def test_features_in_prompts_generation_and_mixed_batches(backend, features):
    layer = Layer(backend, replace(geometry(6, 2, 64), **features))
    layer.check(a=500, b=3)
    layer.check(a=500, b=1)
    layer.check(a=1, b=1)
    layer.check(a=7)


@pytest.mark.parametrize(
    "features", [{}, FEATURES["window-37"], FEATURES["all"]], ids=["plain", "window", "all"]
)
def test_each_sequence_is_causal_or_not(backend, features):
    layer = Layer(backend, replace(geometry(6, 2, 64), **features), bidirectional={"b", "c"})
    layer.check(a=150, b=300, c=5)
    layer.check(b=4, a=4)
    layer.check(a=1, b=1)


def off_the_rounding_edges(layer, start, count):
    """Rows whose keys and values lie near what the cache can hold, so that f32 and f64 round them alike."""
    attention = layer.attention
    heads = layer.fresh_rows(count).reshape(count, -1, attention.head_size).astype(np.float64)
    keys, values = np.split(heads[:, attention.heads :], 2, axis=1)
    jitter = layer.rng.uniform(1 - 1e-4, 1 + 1e-4, keys.shape)
    keys[:] = rotate(
        as_cached(keys, attention.key_type.name) * jitter, attention, -np.arange(start, start + count)
    )
    values[:] = as_cached(values, attention.value_type.name) * jitter
    return heads.reshape(count, -1).astype(np.float32)


@pytest.mark.parametrize(("keys", "values"), PAIRS)
@pytest.mark.parametrize("shape", [(8, 2, 128), (3, 1, 80)], ids=str)
def test_cache_types(backend, shape, keys, values):
    layer, start = typed_layer(backend, geometry(*shape), keys, values), 0
    for count in 1, 700, 1, 5:
        layer.check(a=off_the_rounding_edges(layer, start, count))
        start += count


@pytest.mark.parametrize(
    ("name", "shape"), [("q8_0", (8, 2, 64)), ("q4_0", (4, 2, 256)), ("e5m2", (2, 1, 512))], ids=str
)
def test_few_fresh_tokens_in_a_scaled_cache(backend, name, shape):
    """They start a band, cross from one tile into the next, and share bands with older ones."""
    layer, start = typed_layer(backend, geometry(*shape), name, name), 0
    for count in 2, 1, 123, 4, 1, 5, 1:
        layer.check(a=off_the_rounding_edges(layer, start, count))
        start += count


@pytest.mark.parametrize("name", CACHE_TYPES)
def test_values_come_back_rounded_to_the_cache_type(backend, name):
    """A window of one gives each token its own value back. Some groups are zeros, and sizes vary widely."""
    layer = typed_layer(backend, replace(geometry(2, 2, 64), window=1), "f16", name)
    rows = layer.fresh_rows(200)
    rows[:, -128:] *= 4.0 ** layer.rng.integers(-3, 4, (200, 128))
    rows[::7, -32:] = 0
    actual, expected = layer.run({"a": rows}), attend(rows, layer.attention, 200)
    assert np.isclose(actual, expected, rtol=2**-8, atol=1e-7).mean() > 0.9995  # all but near-ties
    assert not actual[::7, -32:].any()


def test_bf16_holds_what_f16_cannot(backend):
    layer = typed_layer(backend, geometry(8, 2, 128), "bf16", "bf16")
    rows = layer.fresh_rows(100)
    rows[:, -256:] *= 1e6
    assert nmse(layer.run({"a": rows}), attend(rows, layer.attention, 100)) < layer.bound


@pytest.mark.parametrize("name", [name for name in CACHE_TYPES if CACHE_TYPES[name].peak])
def test_nan_survives_a_scaled_cache(backend, name):
    layer = typed_layer(backend, geometry(8, 2, 128), name, name)
    rows = layer.fresh_rows(1)
    rows[0, -1] = np.nan
    assert np.isnan(layer.run({"a": rows})[0, -1])
