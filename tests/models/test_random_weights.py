from collections import Counter

import pytest

from puna.errors import PunaError
from puna.models.architectures import describe
from puna.models.random_weights import MIXES, random_model
from puna.models.tokenizer import Tokenizer
from tests.kernels import oracle


@pytest.mark.parametrize("mix", MIXES)
def test_weights_are_centred_and_of_a_trained_size(mix):
    source = random_model(f"random:llama-tiny:{mix}")
    assert describe(source).tied
    gate, up = (oracle.weights(source.tensors[f"blk.0.ffn_{name}.weight"]) for name in ("gate", "up"))
    coarse_scale = mix.endswith("FP4")  # a power of two, or a few bits
    assert gate.std() == pytest.approx(0.02, rel=0.42 if coarse_scale else 0.05)
    assert abs(gate.mean()) < 0.005
    assert (gate != up).mean() > (0.45 if mix == "Q1_0" else 0.5)  # two values agree half the time


def test_llama_1b_has_the_real_models_size_and_mix():
    tensors = random_model("random:llama-1b:q4_k_m").tensors.values()
    assert Counter(tensor.format.name for tensor in tensors) == {"Q4_K": 96, "Q6_K": 17, "F32": 33}
    assert sum(tensor.data.nbytes for tensor in tensors) / 2**20 == pytest.approx(762.8, abs=0.1)


def test_any_text_survives_the_vocabulary():
    tokenizer, text = Tokenizer(random_model("random:llama-tiny:Q8_0")), "a cab, né \u4e2d\n\x00\xad"
    assert b"".join(map(tokenizer.piece, tokenizer.encode(text))).decode() == text


@pytest.mark.parametrize("name", ["random:", "random:llama-8b", "random:gpt:Q8_0", "random:llama-8b:Q8_K"])
def test_a_wrong_name_lists_the_choices(name):
    with pytest.raises(PunaError, match=r"llama-8b.*Q4_K_M"):
        random_model(name)
