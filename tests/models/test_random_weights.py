from collections import Counter
from math import prod
from pathlib import Path

import numpy as np
import pytest

from puna.engine.model import load
from puna.errors import PunaError
from puna.kernels.cpu import recorder
from puna.kernels.cpu.experts import Routing
from puna.models import random_weights
from puna.models.architectures import FAMILIES, describe
from puna.models.random_shapes import SHAPES
from puna.models.random_weights import MIXES, random_model, random_source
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


def test_every_family_has_a_shape():
    assert {shape.family for shape in SHAPES.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "llama-tiny"])
def test_a_shape_has_as_many_weights_as_its_name_says(name, monkeypatch):
    def unmade(format, deviation, shapes):
        return {name: random_weights.Tensor(format, shape, list) for name, shape in shapes.items()}

    monkeypatch.setattr(random_weights, "_matrices", unmade)
    shape = SHAPES[name]
    source = random_source(Path(name), shape._replace(vocabulary=300), "Q4_K_M")
    assert describe(source).tied == shape.tied
    tables = (shape.vocabulary - 300) * shape.width * (2 - shape.tied)
    billions = (sum(prod(tensor.shape) for tensor in source.tensors.values()) + tables) / 1e9
    rounded = {"mixtral-8x7b": 47, "gpt2-124m": 0.124, "llama-1b": 1.2}
    assert billions == pytest.approx(
        rounded.get(name) or float(name.split("-a")[0].split("-")[-1][:-1]), rel=0.1
    )


def test_tokens_still_spread_over_the_experts_in_the_last_layer(monkeypatch):
    made, shape = [], SHAPES["qwen3-30b-a3b"]
    monkeypatch.setattr(recorder, "Routing", lambda *sizes: made.append(Routing(*sizes)) or made[-1])
    settings = {**shape.settings, "expert_feed_forward_length": 32}
    source = random_source(Path(), shape._replace(layers=8, vocabulary=300, settings=settings), "Q4_0")
    with load(source, device="none", threads=1) as model:
        list(model.generate(range(64), max_tokens=1))
    assert len(np.unique(made[0].chosen)) > 100


def test_any_text_survives_the_vocabulary():
    tokenizer, text = Tokenizer(random_model("random:llama-tiny:Q8_0")), "a cab, né \u4e2d\n\x00\xad"
    assert b"".join(map(tokenizer.piece, tokenizer.encode(text))).decode() == text


@pytest.mark.parametrize("name", ["random:", "random:llama-8b", "random:gpt:Q8_0", "random:llama-8b:Q8_K"])
def test_a_wrong_name_lists_the_choices(name):
    with pytest.raises(PunaError, match=r"llama-8b.*Q4_K_M"):
        random_model(name)
