import numpy as np
import pytest

from puna.kernels import scoring
from tests.kernels.harness import upload

VOCABULARY = 1001


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("rows_at_once", [100, 2])
def test_scores_match_float64(backend, monkeypatch, rows_at_once):
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", rows_at_once * VOCABULARY)
    rng = np.random.default_rng(0)
    first = rng.normal(100, 4, (7, VOCABULARY)).astype(np.float32)
    first[6] = 3  # no range to spread the codes over
    second = first + rng.normal(0, 1, first.shape).astype(np.float32)
    targets = np.argsort(first)[:, -3].tolist()
    log_base, log_p = log_softmax(first), log_softmax(second)

    base = backend.score(upload(backend, first, count=9), targets, None, keep=True).distributions
    stored = base["lowest"][:, None] + base["scale"][:, None] * base["codes"][:, :VOCABULARY]
    assert np.allclose(
        stored, np.maximum(log_base, log_base.max(axis=1, keepdims=True) - 16), rtol=0, atol=2e-4
    )

    scores, kept = backend.score(upload(backend, second, count=9), targets, base, keep=False)
    assert np.allclose(scores["loss"], -log_p[range(7), targets], rtol=0, atol=1e-4)
    assert np.allclose(scores["base_loss"], -log_base[range(7), targets], rtol=0, atol=2e-4)
    assert np.allclose(scores["divergence"], (np.exp(log_base) * (log_base - log_p)).sum(axis=1), atol=1e-3)
    assert scores["same_top"].tolist() == (first.argmax(axis=1) == second.argmax(axis=1)).tolist()
    assert len(kept) == 0


def test_nan_and_infinity_reach_the_loss(backend):
    logits = np.zeros((3, VOCABULARY), np.float32)
    logits[1, 500], logits[2, 500] = np.nan, np.inf
    scores, _ = backend.score(upload(backend, logits), [0, 0, 0], None, keep=True)
    assert np.isfinite(scores["loss"]).tolist() == [True, False, False]
