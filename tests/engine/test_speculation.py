"""An answer written with guesses is held to a plain pass over its own tokens."""

import random
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import puna
from puna import Constraint, Sampling
from puna.engine.draft_model import DraftModel, check_vocabularies
from puna.engine.lookup import Lookup
from puna.engine.model import Model
from puna.engine.sampling import Sampler
from puna.engine.speculation import COSTS, Costs, Speculator, allot
from puna.models.random_shapes import SHAPES
from puna.models.random_weights import random_source
from puna.models.tokenizer import Tokenizer
from tests.engine.backends import Watched
from tests.kernels.sampling_oracle import adjusted, gumbel_noise, softmax
from tests.tiny_model import AWKWARD, SHAPE, all_logits, runner_for, tiny_source, write_tiny

EAGER = Costs(0, 0, 12)
A, B, C = 64, 65, 66
ABC = Sampling(1.5, 0, 1, 0, seed=3, logit_bias={A: 51, B: 50, C: 49})
"""A text of three letters, so that guesses are right about as often as wrong."""
_DELTA_NET = dict(SHAPES["qwen35-0.8b"].settings) | {
    "ssm.group_count": 1,
    "ssm.time_step_rank": 2,
    "ssm.inner_size": 256,
    "full_attention_interval": 2,
}
_FAMILIES = {"windowed": ("gemma3", {"attention.sliding_window": 16}), "recurrent": ("qwen35", _DELTA_NET)}
SOURCES = {"plain": tiny_source()} | {
    name: random_source(Path(name), SHAPE._replace(family=family, settings=settings), "F16")
    for name, (family, settings) in _FAMILIES.items()
}


def guessing(source, backend, draft=None, costs=EAGER):
    drafter = draft and DraftModel(runner_for(draft, backend), 512, -0.03, SHAPE.vocabulary)
    speculator = Speculator(costs, draft is None, drafter, 4)
    return Model(source, Tokenizer(source), runner_for(source, backend), 512, speculator=speculator)


def letters(count, seed=0):
    return random.Random(seed).choices([A, B, C], k=count)


def assert_plain(model, prompt, generation, sampling, constraint=None):
    """Each token wins its draw, or comes as near as an NMSE of 1e-4 allows."""
    guide = constraint and model._guides.start(constraint)
    sampler, tokens = Sampler(sampling, model.source, model.tokenizer, guide), prompt + generation.tokens
    rows = all_logits(model.runner, tokens[:-1], 512)[len(prompt) - 1 :]
    for at, row in enumerate(rows, len(prompt)):
        draw = sampler.draw(tokens[:at])
        scores = adjusted(row, draw) / draw.temperature + gumbel_noise(draw.key, np.arange(len(row)))
        assert scores[tokens[at]] > scores.max() - 0.05
        assert not guide or guide.advance(tokens[at])
    expected = [
        np.log(softmax(row))[record.id] for row, record in zip(rows, generation.logprobs, strict=False)
    ]
    assert (
        np.abs(np.subtract([record.logprob for record in generation.logprobs], expected)).max()
        < 0.03 * rows.std()
    )


@pytest.mark.parametrize("by_model", [False, True], ids=["lookup", "draft model"])
@pytest.mark.parametrize("kind", SOURCES)
def test_guesses_leave_answers_as_they_were(backend, kind, by_model):
    source = SOURCES[kind]
    draft = (tiny_source(shape=AWKWARD) if kind == "plain" else SOURCES["plain"]) if by_model else None
    model = guessing(source, Watched(backend, ready=False), draft)
    penalized = replace(ABC, frequency_penalty=0.3, repeat_last_n=5, dry_multiplier=0.2, dry_allowed_length=3)
    cases = [
        (letters(150), ABC, {"max_tokens": 60, "share_prefix": True}),
        (letters(50, 1), penalized, {"max_tokens": 33}),
        (letters(30, 2), ABC, {"max_tokens": 50, "constraint": Constraint.regex("(a+b|ca){9}")}),
        (letters(60, 3), ABC, {"max_tokens": 70, "stop": "abab"}),
    ]
    generations = [model.generate(prompt, sampling=s, logprobs=1, **more) for prompt, s, more in cases]
    texts = ["".join(generation) for generation in generations]
    assert (len(texts[0]), len(texts[1]), generations[2].finish_reason) == (60, 33, "end")
    written = b"".join(map(model.tokenizer.piece, generations[3].tokens)).decode()
    assert texts[3] == written.partition("abab")[0] and len(written) - len(texts[3]) in (0, 4)
    assert model.occupancy.held_pages == 0 and not (draft and model._drafter.runner.cache.held)
    for (prompt, sampling, more), generation in zip(cases, generations, strict=True):
        assert_plain(model, prompt, generation, sampling, more.get("constraint"))
    assert 20 < sum(g.timing.accepted for g in generations) < sum(g.timing.drafted for g in generations) - 20

    longer = [*cases[0][0], *generations[0].tokens, C]
    following = model.generate(longer, sampling=ABC, logprobs=0, max_tokens=5, share_prefix=True)
    "".join(following)
    assert following.timing.cached_tokens > 128
    assert_plain(model, longer, following, ABC)


@pytest.mark.parametrize("kind", SOURCES)
def test_a_model_foretells_its_own_draws(backend, kind):
    model = guessing(SOURCES[kind], backend, SOURCES[kind])
    generation = model.generate(letters(130), sampling=Sampling(1, 0, 1, 0, 1, True), max_tokens=61)
    "".join(generation)
    assert generation.timing.accepted >= 44 and generation.timing.drafted <= 52


@pytest.mark.parametrize("name", COSTS, ids=["card", "processor"])
def test_lookup_gives_up_where_it_is_wrong_and_then_runs_ahead(backend, name):
    watched, noise = Watched(backend, ready=False), dict.fromkeys(range(100, 108), 1e5)
    prompt = random.Random(0).choices(list(noise), k=400)
    generation = guessing(SOURCES["plain"], watched, costs=COSTS[name]).generate(
        prompt, sampling=Sampling(1e3, 8, 1, 0, seed=0, logit_bias=noise), max_tokens=150
    )
    "".join(generation)
    assert generation.timing.drafted <= 8 and watched.fed >= 135


def test_lookup_copies_in_steps_of_eight_tokens(backend):
    watched = Watched(backend, ready=False)
    model = guessing(SOURCES["plain"], watched, costs=COSTS["CUDA"])
    copy = Sampling(0, logit_bias={A: 99})
    assert ["".join(g) for g in [model.generate([A] * 40, sampling=copy, max_tokens=42) for _ in "12"]] == [
        "a" * 42
    ] * 2
    assert max(sum(len(span.tokens) for span in step) for step in watched.steps[1:]) == 8
    assert len(watched.steps) <= 12


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 9, 2, 5, 6, 1, 2], [3, 4, 9]),
        ([2, 3, 2, 4, 7, 2], [4, 7, 2]),
        ([7, 0x11_0005, 7, 0x11_0005], [7, 0x11_0005, 7]),
    ],
)
def test_lookup_follows_the_longest_match_and_then_the_latest(tokens, guesses):
    for known in range(1, len(tokens) + 1):
        lookup = Lookup(growing := tokens[:known])
        growing += tokens[known:]
        assert lookup.guesses(len(list(islice(lookup.chances(), 3)))) == guesses


def test_the_likeliest_guesses_get_the_room():
    costs = Costs(0.25, 0.03, 8)
    assert allot({"sure": [0.95] * 9, "unsure": [0.8] * 9, "lost": []}, costs, 7) == {"sure": 4, "unsure": 1}
    assert allot({"one": [0.2] * 9}, costs, 7) == allot({"one": [0.9] * 9}, costs, 7, depth_cost=1) == {}


def test_a_draft_model_must_share_the_vocabulary(tmp_path):
    source = SOURCES["plain"]
    tokens = source.texts("tokenizer.ggml.tokens")
    check_vocabularies(source, tiny_source(metadata={"tokenizer.ggml.tokens": [*tokens, "<pad>"]}))
    for others, message in (tokens[::-1], "its token 0 is"), (tokens * 3, "it has 1,545 tokens"):
        with pytest.raises(puna.PunaError, match=message):
            puna.load(source, draft=tiny_source(metadata={"tokenizer.ggml.tokens": others}))
    small = write_tiny(tmp_path / "small.gguf", formats=("Q4_0",))
    with puna.load(source, draft=small, draft_tokens=2, device="none", threads=1) as model:
        generation = model.generate("hi", sampling=ABC, max_tokens=9)
        assert len("".join(generation)) == 9 and generation.timing.drafted
