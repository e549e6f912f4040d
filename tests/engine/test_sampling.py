import math
import random
from dataclasses import replace

import numpy as np
import pytest

from puna import PunaError, Sampling
from puna.engine.repetition import Dry, Tally, find_breakers
from puna.engine.sampling import Sampler
from puna.kernels.draws import CHANGE, Draw
from puna.models.tokenizer import Tokenizer
from tests.kernels.harness import upload
from tests.kernels.sampling_oracle import assert_frequencies, candidates, softmax
from tests.tiny_model import tiny_source

SOURCE = tiny_source()
TOKENIZER = Tokenizer(SOURCE)


def sampler(metadata=None, **given):
    return Sampler(Sampling(**given), replace(SOURCE, metadata=SOURCE.metadata | (metadata or {})), TOKENIZER)


def test_the_caller_comes_first_then_the_file_then_llama_cpps_defaults():
    in_file = {"temp": 0.5, "top_k": np.int32(20), "penalty_repeat": 1.5, "penalty_last_n": 1}
    in_file = {f"general.sampling.{key}": value for key, value in in_file.items()}
    for chosen, expected in (
        (sampler(), (0.8, 40, 0.95, 0.05, {})),
        (sampler(in_file), (0.5, 20, 0.95, 0.05, {8: (1.5, 0)})),
        (sampler(in_file, temperature=0, min_p=0, repeat_penalty=1), (0, 20, 0.95, 0, {})),
    ):
        draw = chosen.draw([7, 8])
        assert (draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.penalties) == expected
    with pytest.raises(PunaError, match=r"tiny\.gguf: general\.sampling\.top_p"):
        sampler({"general.sampling.top_p": 3.0})


def test_keys_depend_on_the_seed_and_the_position_alone():
    keys = [sampler(seed=seed).draw([1] * position).key for seed in range(20) for position in range(20)]
    assert len(set(keys)) == 400
    assert sampler(seed=3, temperature=2).draw([2], [5, 6, 7]).key == keys[64]
    assert len({sampler().seed for _ in range(4)}) > 1


def test_ignoring_the_end_bans_every_end_token():
    assert sampler(ignore_eos=True).draw([]).biases == dict.fromkeys(TOKENIZER.end_tokens, -math.inf) != {}
    assert not sampler().draw([]).biases


def test_tokens_that_the_file_suppresses_are_banned():
    source = tiny_source(metadata={"tokenizer.ggml.suppress_tokens": np.array([7], np.int32)})
    assert Sampler(Sampling(), source, Tokenizer(source)).draw([]).biases == {7: -math.inf}


ROW = np.random.default_rng(3).normal(0, 1.2, 24).astype(np.float32)
PAST = [1, 2, 6, 9, 2, 1, 1, 6, 0, 2, 6]


def drawn_as(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, **others):
    ids, logits = candidates(ROW, Draw(0, temperature, top_k, top_p, min_p, **others))
    return np.bincount(ids, softmax(logits / temperature), len(ROW))


@pytest.mark.parametrize(
    ("given", "chances"),
    [
        ({}, drawn_as()),
        ({"temperature": None, "top_k": None, "top_p": None, "min_p": None}, drawn_as(0.8, 40, 0.95, 0.05)),
        ({"top_k": 5, "temperature": 2.0}, drawn_as(2.0, 5)),
        ({"typical_p": 0.4}, drawn_as(typical_p=0.4)),
        ({"top_n_sigma": 1.5}, drawn_as(top_n_sigma=1.5)),
        ({"xtc_probability": 0.7}, 0.7 * drawn_as(xtc_threshold=0.1) + 0.3 * drawn_as()),
        ({"logit_bias": {9: -math.inf, 4: 3}}, drawn_as(biases={9: -math.inf, 4: 3})),
        ({"repeat_penalty": 2, "repeat_last_n": 3}, drawn_as(penalties=dict.fromkeys((0, 2, 6), (2, 0)))),
        ({"presence_penalty": 1}, drawn_as(penalties=dict.fromkeys(PAST, (1, 1)))),
        (
            {"frequency_penalty": 0.5, "repeat_last_n": -1},
            drawn_as(penalties={token: (1, PAST.count(token) / 2) for token in PAST}),
        ),
        (
            {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_sequence_breakers": []},
            drawn_as(penalties={9: (1, 3.5), 0: (1, 2)}),
        ),
    ],
)
def test_each_setting_draws_from_its_distribution(backend, given, chances):
    plain, tokens = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}, []
    chosen = sampler(**plain | given)
    for first in range(0, 2000, 100):
        draws = [chosen.draw(PAST) for chosen.seed in range(first, first + 100)]
        tokens += backend.sample(upload(backend, np.tile(ROW, (100, 1))), draws).tokens()
    assert_frequencies(tokens, chances)
    if given:  # the test can tell the setting from none
        with pytest.raises(AssertionError):
            assert_frequencies(tokens, drawn_as())


def test_dry_charges_each_token_for_the_longest_repetition_that_it_would_extend():
    rng = random.Random(0)
    for _ in range(300):
        past, allowed = rng.choices(range(5), [9, 9, 3, 2, 1], k=rng.randint(1, 30)), rng.randint(0, 3)
        # Token 4 is a breaker, and so is 2 followed by 3.
        ends = [at + 1 for at in range(len(past)) if past[at] == 4 or past[max(at - 1, 0) : at + 1] == [2, 3]]
        expected = {}
        for length in range(allowed, len(past) - max(ends, default=0) + 1):
            for at in range(length, len(past)):
                if at and past[at] != 4 and past[at - length : at] == past[len(past) - length :]:
                    expected[past[at]] = pytest.approx((1, 0.8 * 1.75 ** (length - allowed)))
        Dry(-1, 0.8, 1.75, allowed, {4: {()}, 2: {(3,)}}).add_to(penalties := {}, past, ())
        assert penalties == expected


@pytest.mark.parametrize("size", [-1, 1, 7, 40])
def test_a_window_that_has_moved_charges_as_a_new_one_would(size):
    rng, tokens = random.Random(size), []
    given = {"frequency_penalty": 0.5, "dry_multiplier": 1, "dry_allowed_length": 1, "logit_bias": {3: 1}}
    moving = sampler(**given, repeat_last_n=size, dry_penalty_last_n=size)
    for _ in range(60):
        tokens += rng.choices(range(6), k=rng.choice([0, 1, 1, 9]))
        guesses = rng.choices(range(9), k=rng.choice([0, 1, 9]))
        recent = (tokens + guesses)[-size if size > 0 else 0 :]
        expected = sampler(**given, repeat_last_n=-1, dry_penalty_last_n=-1).draw(recent).penalties
        draw = moving.draw(tokens, guesses)
        moving.draw(tokens, [1, 8])  # leaves the earlier draw as it is
        assert draw.penalties == expected and set(expected) == set(recent)
        changes = [(token, token == 3, *expected.get(token, (1, 0))) for token in sorted({3, *recent})]
        for vocabulary in (5, 9):
            packed = draw.packed_changes(vocabulary)
            assert sorted(CHANGE.iter_unpack(packed)) == [each for each in changes if each[0] < vocabulary]


def test_penalties_look_at_each_token_once(monkeypatch):
    counted, tokens = [], list(range(500)) * 4
    for kind in (Tally, Dry):
        monkeypatch.setattr(kind, "_count", lambda _, place, change: counted.append(place))
    chosen = sampler(presence_penalty=1, repeat_last_n=-1, dry_multiplier=1, dry_penalty_last_n=-1)
    for length in range(1900, 2001):
        chosen.draw(tokens[:length])
    assert sorted(counted) == sorted(2 * [*range(2000)])


def test_dry_stays_finite_in_a_long_loop():
    [(_, amount)] = sampler(dry_multiplier=1e6, dry_penalty_last_n=-1).draw([300] * 5000).penalties.values()
    assert 1e20 < amount < 1e38


def test_a_breaker_is_found_within_tokens_and_across_them():
    ids = {TOKENIZER.piece(token): token for token in range(TOKENIZER.size)}
    breakers = find_breakers(TOKENIZER, ("b", "q!"))
    assert breakers[ids[b"ab"]] == breakers[ids[b"b"]] == {()}
    assert breakers[ids[b"q"]] == {(ids[b"!"],)} and ids[b"!"] not in breakers
    assert find_breakers(TOKENIZER, ("q",)) != breakers and find_breakers(TOKENIZER, ("b", "q!")) is breakers


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ({"temperature": math.nan}, "temperature"),
        ({"temperature": 1e39}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"top_k": 1.5}, "top-k"),
        ({"top_p": 1.5}, "top-p"),
        ({"min_p": math.nan}, "min-p"),
        ({"seed": -2}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"repeat_penalty": 0}, "repeat-penalty"),
        ({"repeat_last_n": -2}, "repeat-last-n"),
        ({"dry_sequence_breakers": "ab"}, "breakers"),
        ({"logit_bias": {"a": 1}}, "token id"),
        ({"logit_bias": {1: math.inf}}, "bias of token 1"),
        ({"logit_bias": {515: 1}}, "outside the vocabulary"),
    ],
)
def test_settings_out_of_range_are_named(given, name):
    with pytest.raises(PunaError, match=name):
        sampler(**given)
