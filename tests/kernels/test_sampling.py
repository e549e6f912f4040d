from dataclasses import replace

import numpy as np
import pytest

from puna.kernels.draws import Draw
from puna.kernels.step import Span
from tests.kernels.harness import record, room_for, upload
from tests.kernels.oracle import random_tensor, weights
from tests.kernels.sampling_oracle import softmax, winners

DEFAULT = Draw(key=0, temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
UNCUT = Draw(key=0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
GREEDY = replace(DEFAULT, temperature=0.0)
SETTINGS = {
    "default": DEFAULT,
    "uncut": UNCUT,
    "greedy": GREEDY,
    "top-k 1": replace(UNCUT, top_k=1),
    "top-k 3000": replace(UNCUT, top_k=3000, temperature=3.0),
    "top-p": replace(UNCUT, top_p=0.9, temperature=2.0),
    "top-p 0": replace(UNCUT, top_p=0.0),
    "min-p": replace(UNCUT, min_p=0.01, temperature=2.0),
    "min-p 1": replace(UNCUT, min_p=1.0),
    "all cuts, hot": Draw(key=0, temperature=10.0, top_k=200, top_p=0.8, min_p=0.002),
    "biases": replace(DEFAULT, biases={3: 9.0, 5: -np.inf, 11: 7.5, 20: -2.0}),
    "penalties": replace(
        DEFAULT, biases={3: 14.0, 7: 15.0}, penalties={3: (1.3, 0.5), 9: (0.5, -12), 7: (2, -3)}
    ),
    "top-n-sigma": replace(UNCUT, top_n_sigma=0.7, temperature=5.0, biases={1: -np.inf}),
    "typical": replace(UNCUT, typical_p=0.3, temperature=2.0),
    "typical 0": replace(DEFAULT, typical_p=0.0),
    "typical, greedy": replace(GREEDY, typical_p=0.2),
    "xtc": replace(DEFAULT, xtc_threshold=0.05),
    "xtc, greedy": replace(UNCUT, xtc_threshold=0.01, temperature=0.0),
    "mask": replace(DEFAULT, mask=np.random.default_rng(1).bytes(16032)),
    "everything": Draw(0, 3.0, 300, 0.9, 0.02, {2: 9.0}, {2: (1.1, 1.0)}, 2.5, 0.8, 0.04, b"\x75" * 16032, 3),
}


def keyed(draw, count):
    keys = np.random.default_rng(7).integers(0, 2**64, count, np.uint64)
    return [replace(draw, key=int(key)) for key in keys]


def random_logits(count, vocabulary):
    return np.random.default_rng(vocabulary).normal(-3, 3, (count, vocabulary)).astype(np.float32)


def sample(backend, logits, draws):
    return backend.sample(upload(backend, logits), draws).tokens()


def sample_one_row(backend, row, draw, count):
    draws, logits = keyed(draw, count), np.tile(row.astype(np.float32), (50, 1))
    return [token for at in range(0, count, 50) for token in sample(backend, logits, draws[at : at + 50])]


@pytest.mark.parametrize("vocabulary", [29, 1000, 50257])
@pytest.mark.parametrize("setting", SETTINGS)
def test_draws_match_the_oracle(backend, setting, vocabulary):
    logits, draws = (
        random_logits(count := 12 if vocabulary < 9999 else 4, vocabulary),
        keyed(SETTINGS[setting], count),
    )
    for row, draw, token in zip(logits, draws, sample(backend, logits, draws), strict=True):
        assert token in winners(row, draw)


def test_each_row_has_its_own_settings(backend):
    draws = [replace(draw, key=2**64 - 1 - index) for index, draw in enumerate(SETTINGS.values())]
    logits = random_logits(len(draws) + 2, 128256)
    for row, draw, token in zip(logits[:-2], draws, sample(backend, logits, draws), strict=True):
        assert token in winners(row, draw)


@pytest.mark.parametrize("vocabulary", [7, 50257])
def test_log_probabilities_are_those_of_the_logits_as_they_came(backend, vocabulary):
    logits = random_logits(5, vocabulary)
    logits[:, 2], logits[:, 4] = -np.inf, logits[:, 5]
    changed = replace(DEFAULT, biases={1: 99.0}, penalties={1: (2.0, 1.0)}, mask=b"\x03" * 6283)
    draws = [
        DEFAULT,
        *(
            replace(d, alternatives=n)
            for d, n in zip((GREEDY, UNCUT, changed, DEFAULT), (0, 1, 5, 20), strict=True)
        ),
    ]
    sampled = backend.sample(upload(backend, logits), draws)
    assert sampled.tokens()[3] == 1
    for row in range(1, 5):
        with np.errstate(divide="ignore"):
            expected = np.log(softmax(logits[row].astype(np.float64)))
        best = np.argsort(-expected, kind="stable")[: min(draws[row].alternatives, vocabulary - 1)]
        drawn, top = sampled.odds(row)
        assert [token for token, _ in top] == best.tolist()
        assert np.allclose([drawn, *(x for _, x in top)], expected[[sampled.tokens()[row], *best]], atol=1e-5)


def test_masks_and_biases_may_be_made_for_another_size_of_vocabulary(backend):
    draws = [
        replace(GREEDY, mask=b"\x04", biases={500: 9.0}),
        replace(GREEDY, mask=b"\0" * 12 + b"\xf8" * 99),
    ]
    assert sample(backend, random_logits(2, 100), draws) == [2, 99]


@pytest.mark.parametrize("setting", ["default", "uncut", "greedy", "everything"])
def test_logits_that_cannot_be_sampled_give_none(backend, setting):
    draw = SETTINGS[setting]
    logits = random_logits(6, 5003)
    logits[0, 5002] = np.nan
    logits[1, 17] = np.inf
    logits[2] = -np.inf
    logits[3, 2500] = -np.nan
    logits[4] = np.nan
    *spoiled, sound = sample(backend, logits, [draw] * 6)
    assert spoiled == [None] * 5
    assert sound in winners(logits[5], draw)


@pytest.mark.parametrize("draw", [DEFAULT, UNCUT, GREEDY])
def test_banned_tokens_are_never_drawn(backend, draw):
    row = np.zeros(300)
    row[[4, 299]] = 30
    banned = dict.fromkeys(set(range(300)) - {8, 200}, -np.inf)
    drawn = set(sample_one_row(backend, row, replace(draw, biases=banned), 100))
    assert drawn == ({8} if draw is GREEDY else {8, 200})
    everything = dict.fromkeys(range(300), -np.inf)
    assert sample_one_row(backend, row, replace(draw, biases=everything), 1) == [None]


def test_equal_logits_rank_by_lower_id(backend):
    row = np.zeros(40000)
    row[[39999, 20000, 1025, 700, 33]] = 20
    assert sample_one_row(backend, row, GREEDY, 1) == [33]
    assert set(sample_one_row(backend, row, replace(UNCUT, top_k=3), 100)) == {33, 700, 1025}
    assert set(sample_one_row(backend, row, replace(UNCUT, top_p=0.3), 100)) == {33, 700}
    assert set(sample_one_row(backend, np.zeros(40000), replace(UNCUT, top_k=4), 100)) == {0, 1, 2, 3}


@pytest.mark.parametrize(("sequences", "rows"), [(1, [0]), (3, [0, 1]), (6, [1, 2, 4])])
def test_feed_puts_the_drawn_tokens_into_the_next_step(backend, sequences, rows):
    table = random_tensor("F16", 203, 100)
    step = [Span([0], 5, [page], 1) for page in range(sequences)]
    room = room_for(backend, step)
    out = backend.rows(room.tokens, 100)
    lookup = record(backend, room, "embed", out, backend.load_matrix([table]))
    logits = random_logits(sequences, 203)
    sampled = backend.sample(upload(backend, logits), [GREEDY] * sequences)
    lookup.replay(step, feed=sampled.only(rows))
    fed = [*logits.argmax(axis=1)[rows], *[0] * (sequences - len(rows))]
    assert np.array_equal(backend.read(out.first(sequences)), weights(table)[fed])
    backend.synchronize()
    assert sampled.tokens() == logits.argmax(axis=1).tolist()


def test_feeding_a_failed_draw_is_harmless(backend):
    """The engine queues the next step before it learns that the draw failed."""
    step = [Span([0], 5, [0], 1)]
    room = room_for(backend, step)
    out = backend.rows(room.tokens, 100)
    lookup = record(backend, room, "embed", out, backend.load_matrix([random_tensor("F16", 203, 100)]))
    sampled = backend.sample(upload(backend, np.full((1, 203), np.nan)), [DEFAULT])
    lookup.replay(step, feed=sampled)
    backend.synchronize()
    assert sampled.tokens() == [None]
