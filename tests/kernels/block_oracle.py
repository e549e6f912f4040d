"""Float64 references for activations, norms, experts and the delta net."""

import numpy as np

from tests.kernels.oracle import nmse


def assert_close(actual, expected, bound):
    assert nmse(actual, expected) < bound
    # One wrong token could hide in the mean of hundreds.
    assert max(nmse(*pair) for pair in zip(actual, expected, strict=True)) < 10 * bound


def matmul_bound(*tensors):
    return 2e-4 if any(tensor.format.quantized for tensor in tensors) else 1e-5


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def activate(name, x):
    x = np.float64(x)
    if name == "gelu":
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return sigmoid(x) * (1 if name == "sigmoid" else x)


def gated(name, gate, up):
    if name == "clamped":
        gate = np.minimum(gate, 7)
        return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)
    return activate(name, gate) * up


def normalize(x, weight, epsilon, bias=None):
    groups = np.float64(x).reshape(len(x), -1, len(weight))
    if bias is not None:
        groups = groups - groups.mean(axis=2, keepdims=True)
    groups = groups / np.sqrt(np.square(groups).mean(axis=2, keepdims=True) + epsilon) * weight
    return (groups if bias is None else groups + bias).reshape(x.shape)


def mixture(x, scores, used, matrices, activation, biases, scales):
    """`matrices` and `biases` are the gate's, up's and down's, each indexed by expert."""
    chosen = np.argsort(-scores, axis=1, kind="stable")[:, :used]
    odds = np.take_along_axis(np.exp(np.float64(scores) - scores.max(axis=1, keepdims=True)), chosen, 1)
    shares, out = odds / odds.sum(axis=1, keepdims=True), np.zeros((len(x), matrices[2].shape[1]))
    for expert in np.unique(chosen):
        tokens, ranks = np.nonzero(chosen == expert)
        gate, up = (x[tokens] @ matrices[i][expert].T + biases[i][expert] for i in (0, 1))
        result = gated(activation, gate, up) @ matrices[2][expert].T + biases[2][expert]
        out[tokens] += result * shares[tokens, ranks, None] * scales[expert]
    return out


def delta_net(qkv, rates, shape, taps, decay, step_bias):
    """The results for one whole sequence."""
    key_heads, value_heads, key_size, value_size = shape
    padded = np.vstack([np.zeros((3, qkv.shape[1])), qkv])
    mixed = activate("silu", sum(padded[tap : tap + len(qkv)] * taps[tap] for tap in range(4)))
    both = mixed[:, : 2 * key_heads * key_size].reshape(len(qkv), 2, key_heads, key_size)
    both = both / np.sqrt(np.square(both).sum(axis=3, keepdims=True) + 1e-6)
    both = both[:, :, np.arange(value_heads) % key_heads, None]
    values = mixed[:, 2 * key_heads * key_size :].reshape(len(qkv), value_heads, 1, value_size)
    state, results = np.zeros((value_heads, key_size, value_size)), []
    for (query, key), value, (b, a) in zip(
        both, values, np.float64(rates).reshape(-1, 2, value_heads), strict=True
    ):
        state *= np.exp(decay * np.logaddexp(0, a + step_bias))[:, None, None]
        state += key.swapaxes(1, 2) * (sigmoid(b)[:, None, None] * (value - key @ state))
        results.append((query @ state).ravel() / np.sqrt(key_size))
    return np.array(results)
