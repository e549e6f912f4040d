"""The samplers as lists that get shorter, in float64."""

import numpy as np


def softmax(logits):
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def adjusted(logits, draw):
    logits = logits.astype(np.float32)
    for token, bias in draw.biases.items():
        logits[token] += np.float32(bias)
    for token, (factor, amount) in draw.penalties.items():
        logits[token] = logits[token] / factor if logits[token] > 0 else logits[token] * factor
        logits[token] -= amount
    if draw.mask is not None:
        logits[[not draw.mask[token // 8] >> token % 8 & 1 for token in range(len(logits))]] = -np.inf
    return logits.astype(np.float64)


def candidates(logits, draw, slack=0.0):
    """The ids that survive the cuts, best first, and their logits. `slack` moves each cut a little."""
    logits = adjusted(logits, draw)
    ids = np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]
    if draw.top_n_sigma > 0:
        ids = ids[logits[ids] >= logits.max() - draw.top_n_sigma * logits[ids].std() * (1 + slack)]
    if draw.top_k > 0:
        ids = ids[: draw.top_k]
    if draw.typical_p < 1:
        chances = softmax(logits[ids])
        order = np.argsort(np.abs(np.log(chances) - (chances * np.log(chances)).sum()))
        ids = ids[np.sort(order[: 1 + (np.cumsum(chances[order]) <= draw.typical_p + slack).sum()])]
    if draw.top_p < 1:
        ids = ids[: 1 + (np.cumsum(softmax(logits[ids])) < draw.top_p + slack).sum()]
    ids = ids[: max(1, (np.exp(logits[ids] - logits[ids[0]]) >= draw.min_p * (1 - slack)).sum())]
    if draw.xtc_threshold <= 0.5:
        ids = ids[max(0, (softmax(logits[ids]) >= draw.xtc_threshold * (1 + slack)).sum() - 1) :]
    return ids, logits[ids]


def gumbel_noise(key, ids):
    z = np.uint64(key) + ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return -np.log(-np.log(((z >> np.uint64(41)) + 0.5) / 2**23))


def winners(logits, draw):
    """The token that `draw` picks, and any that f32 rounding could put in its place."""
    found = set()
    for slack in -2e-5, 0.0, 2e-5:
        ids, ranked = candidates(logits, draw, slack)
        if draw.temperature <= 0:
            found.add(int(ids[0]))
        else:
            scores = ranked / draw.temperature + gumbel_noise(draw.key, ids)
            found.update(ids[scores >= scores.max() - 1e-3].tolist())
    return found


def assert_frequencies(tokens, chances):
    """Chi-squared with at most 23 degrees of freedom passes 60 once in 25,000 times."""
    counts, possible = np.bincount(tokens, minlength=len(chances)), chances > 0
    expected = len(tokens) * chances[possible]
    assert possible.sum() <= 24 and not counts[~possible].any()
    assert (np.square(counts[possible] - expected) / expected).sum() < 60
