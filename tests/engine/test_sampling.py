import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from puna import PunaError, Sampling
from puna.engine.sampling import Sampler
from puna.models.source import ModelSource


def sampler(metadata=None, **given):
    return Sampler(
        Sampling(**given),
        ModelSource(Path("m.gguf"), metadata or {}, {}),
        SimpleNamespace(size=9, end_tokens={2, 5}),
    )


def test_the_caller_comes_first_then_the_file_then_llama_cpps_defaults():
    in_file = {"general.sampling.temp": np.float32(0.5), "general.sampling.top_k": np.int32(20)}
    for draw, expected in (
        (sampler().draw([]), (0.8, 40, 0.95, 0.05)),
        (sampler(in_file).draw([]), (0.5, 20, 0.95, 0.05)),
        (sampler(in_file, temperature=0, min_p=0).draw([]), (0, 20, 0.95, 0)),
    ):
        assert (draw.temperature, draw.top_k, draw.top_p, draw.min_p) == expected


def test_keys_depend_on_the_seed_and_the_position_alone():
    keys = [sampler(seed=seed).draw([1] * position).key for seed in range(20) for position in range(20)]
    assert len(set(keys)) == 400
    assert sampler(seed=3, temperature=2).draw([2] * 4).key == keys[64]
    assert len({sampler().seed for _ in range(4)}) > 1


def test_ignoring_the_end_bans_every_end_token():
    assert sampler(ignore_eos=True).draw([]).biases == {2: -math.inf, 5: -math.inf}
    assert not sampler().draw([]).biases


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": 1e39}, "temperature"),
        ({"top_p": 1.5}, "top-p"),
        ({"min_p": math.nan}, "min-p"),
        ({"seed": -2}, "seed"),
        ({"seed": 2**64}, "seed"),
    ],
)
def test_settings_out_of_range_are_named(given, name):
    with pytest.raises(PunaError, match=name):
        sampler(**given)
