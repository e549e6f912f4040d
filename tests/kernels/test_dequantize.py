import numpy as np
import pytest

from puna.kernels.formats import FORMATS
from puna.kernels.step import Span, StepShape
from tests.kernels.harness import prompt, record, room_for, same_bits, upload
from tests.kernels.oracle import random_rows, random_tensor, weights


def awkward_width(name):
    return {1: 100, 32: 96, 64: 192, 128: 384, 256: 768}[FORMATS[name].block_weights]


def assert_equal_but_for_rounding(actual, expected):
    # A fused multiply-add rounds once where NumPy rounds twice, so the error follows the terms' size.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2**-22 * np.abs(expected).max())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rows", [1, 16, 203])
def test_dequantize_matches_the_oracle(backend, name, rows):
    tensor = random_tensor(name, rows, awkward_width(name))
    assert_equal_but_for_rounding(backend.dequantize(backend.load_matrix([tensor])), weights(tensor))


@pytest.mark.parametrize("name", FORMATS)
def test_embed_looks_up_each_steps_tokens(backend, name):
    tensor = random_tensor(name, 203, awkward_width(name))
    room = room_for(backend, prompt(range(11)))
    out = backend.rows(room.tokens, tensor.shape[1])
    lookup = record(backend, room, "embed", out, backend.load_matrix([tensor]))
    for tokens in [0, 202, 7, 7, 8, 15, 16, 63, 64, 129, 192], range(100, 111):
        lookup.replay(prompt(tokens))
        assert_equal_but_for_rounding(backend.read(out.first(11)), weights(tensor)[list(tokens)])


@pytest.mark.parametrize("width", [100, 576])
def test_select_gathers_the_rows_that_need_logits(backend, width):
    step = [
        Span([0] * 5, 0, [0], 1),
        Span([0] * 9, 0, [1], 0),
        Span([0], 3, [2], 1),
        Span([0] * 4, 0, [3], 3),
    ]
    room = room_for(backend, step)
    x = random_rows(19, width)
    out = backend.rows(room.logits, width)
    record(backend, room, "select", out, upload(backend, x, room.tokens)).replay(step)
    assert same_bits(backend.read(out.first(5)), x[[4, 14, 16, 17, 18]])


@pytest.mark.parametrize("generating", [False, True])
@pytest.mark.parametrize("tokens", [1, 2, 7, 9, 33, 300, 512, 2049])
def test_a_bucket_holds_its_shape_and_is_its_own_bucket(backend, tokens, generating):
    sequences = tokens if generating else 1
    shape = StepShape(tokens, sequences, sequences if generating else 0, sequences + 40, generating)
    room = backend.bucket(shape)
    assert all(have >= need for have, need in zip(room[:4], shape[:4], strict=True))
    assert generating or not room.generating
    assert backend.bucket(room) == room
