import numpy as np
import pytest

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Tensor
from puna.models.architectures import describe
from tests.tiny_model import tiny_source, vector


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"general.architecture": "a" * 10**6}, {}, "'a{400,500}[.]{3}a{200,400}' is not supported"),
        ({}, {"\x1b[2J\n": vector([1])}, r"tensor \\x1b\[2J\\n would go unused"),
        ({"llama.expert_count": 8}, {}, "llama.expert_used_count is missing"),
        ({"llama.rope.scaling.type": "ntk"}, {}, "RoPE scaling 'ntk' is not supported"),
        ({"llama.rope.dimension_count": 15}, {}, "should be even"),
        ({"llama.rope.dimension_count": 66}, {}, "dimension_count should be a whole number from 2 to 64"),
        ({"llama.rope.freq_base": -1.0}, {}, "positive"),
        ({}, {"rope_freqs.weight": vector([0] * 32)}, "positive"),
        ({}, {"rope_freqs.weight": vector([1] * 31)}, "rope_freqs.weight has shape"),
        ({"llama.attention.head_count_kv": 3}, {}, "4 query heads cannot share 3"),
        ({"llama.attention.key_length": 100}, {}, "head size 100"),
        ({"llama.attention.value_length": 32}, {}, "different lengths"),
        ({"llama.feed_forward_length": 768}, {}, r"blk.0.ffn_gate.weight has shape \(512, 256\)"),
        ({"llama.block_count": 2**31 - 1}, {}, "block_count should be a whole number from 1 to 1024"),
        (
            {"llama.context_length": 2**24 + 1},
            {},
            "context_length should be a whole number from 1 to 16777216",
        ),
        ({"llama.attention.head_count": np.array([4, 2**40])}, {}, "whole numbers from 1 to 1024"),
        ({"llama.embedding_length": 2**17}, {}, "embedding_length should be a whole number from 1 to 65536"),
        ({"llama.attention.head_count": 1024, "llama.attention.key_length": 80}, {}, "wider than the limit"),
        ({"llama.embedding_length": 254}, {}, "embedding_length should be a multiple of 4"),
        ({"llama.feed_forward_length": np.array([512, 510])}, {}, "multiple of 4, not 510"),
        ({"llama.attention.layer_norm_rms_epsilon": -1.0}, {}, "epsilon should be from 0 to 1"),
        ({"llama.final_logit_softcapping": 1e-45}, {}, "softcapping should be 0, or from 1e-9 to 1e9"),
        ({"tokenizer.ggml.tokens": ["a"] * (2**20 + 1)}, {}, "the limit is 1048576"),
        ({"llama.block_count": 3}, {}, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, {}, "blk.1.attn_k.weight and 8 more would go unused"),
        ({"llama.context_length": None}, {}, "llama.context_length is missing"),
        ({"tokenizer.ggml.tokens": ["a"] * 9}, {}, "token_embd.weight has shape"),
        ({}, {"blk.0.attn_q.scale": vector([1])}, "blk.0.attn_q.scale would go unused"),
    ],
)
def test_refusals_name_the_file_and_the_cause(metadata, tensors, message):
    with pytest.raises(PunaError, match=f"^tiny.gguf: .*{message}"):
        describe(tiny_source(metadata=metadata, tensors=tensors))


def frequencies(metadata=None, tensors=None):
    return np.array(describe(tiny_source(metadata=metadata, tensors=tensors)).layers[0].mixer.frequencies)


def test_other_ways_to_write_a_scaling():
    plain = frequencies()
    assert np.allclose(frequencies({"llama.rope.scale_linear": 2.0}), plain / 2)
    assert np.allclose(
        frequencies({"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 2.0}), plain
    )
    assert np.allclose(frequencies({"llama.rope.scaling.factor": 0.0}), plain)
    halves = Tensor(FORMATS["F16"], (32,), np.full(32, 4, np.float16).view(np.uint8))
    assert np.allclose(frequencies(tensors={"rope_freqs.weight": halves}), plain / 4)
