import numpy as np
import pytest

from puna.kernels.operands import DeltaNet, Recurrence
from puna.kernels.step import PAGE_TOKENS, Span
from tests.kernels.block_oracle import assert_close, delta_net
from tests.kernels.harness import fill, record, room_for, same_bits, upload, vector

BOUND = 1e-5
SMALL = (2, 4, 32, 32)
"""Key heads, value heads, key size and value size."""


class Net:
    """One layer with its states, and the rows that have led to the state in each slot."""

    def __init__(self, backend, shape=SMALL, slots=6):
        self.backend, self.shape, self.rng = backend, shape, np.random.default_rng(0)
        key_heads, heads, key_size, value_size = shape
        self.width = 2 * key_heads * key_size + heads * value_size
        taps, step_bias = self.rng.normal(0, 0.5, (4, self.width)), self.rng.standard_normal(heads)
        decay = -np.geomspace(0.003, 30, heads)
        self.weights = taps, decay, step_bias
        self.net = DeltaNet(
            Recurrence(*shape), upload(backend, taps), vector(backend, decay), vector(backend, step_bias)
        )
        self.states, self.history, self.records = (
            backend.grow(None, slots * self.net.sizes.state_bytes),
            {},
            {},
        )

    def fresh_rows(self, count):
        """The net's input, and then its rates."""
        return self.rng.standard_normal((count, self.width + 2 * self.shape[1]), np.float32)

    def run(self, *moves):
        """A move is some rows, the slot that they go on from or None, and the slot that they fill."""
        before = [rows[:0] if source is None else self.history[source] for rows, source, _ in moves]
        step = []
        for earlier, (rows, source, target) in zip(before, moves, strict=True):
            self.history[target] = np.vstack([earlier, rows])
            pages = [0] * (len(self.history[target]) // PAGE_TOKENS + 1)
            slots = target if source is None else source, target
            step.append(Span([0] * len(rows), len(earlier), pages, 1, slots=slots))
        room, rows = room_for(self.backend, step), np.vstack([rows for rows, *_ in moves])
        if room not in self.records:
            x = self.backend.rows(room.tokens, rows.shape[1])
            out = self.backend.rows(room.tokens, self.shape[1] * self.shape[3])
            views = x.columns(0, self.width), x.columns(self.width, x.width - self.width)
            self.records[room] = (
                record(self.backend, room, "recur", out, *views, self.net, self.states),
                x,
                out,
            )
        replayed, x, out = self.records[room]
        fill(self.backend, x, rows)
        replayed.replay(step)
        return self.backend.read(out.first(len(rows)))

    def check(self, *moves):
        """Here a move may give just the number of its rows."""
        moves = [(self.fresh_rows(n) if isinstance(n, int) else n, *slots) for n, *slots in moves]
        actual = self.run(*moves)
        expected = [
            delta_net(*np.hsplit(self.history[target], [self.width]), self.shape, *self.weights)[-len(rows) :]
            for rows, _, target in moves
        ]
        assert_close(actual, np.vstack(expected), BOUND)
        return actual


@pytest.mark.parametrize("shape", [SMALL, (3, 3, 64, 96), (2, 6, 128, 128)], ids=str)
def test_a_prompt_and_then_generation(backend, shape):
    net = Net(backend, shape)
    net.check((41, None, 1))
    for count in 1, 1, 2, 1:
        net.check((count, 1, 1))


@pytest.mark.parametrize("chunks", [[1] * 6, [2, 1, 2, 5, 8, 9], [300, 64, 1, 131]], ids=str)
def test_a_sequence_in_chunks(backend, chunks):
    net = Net(backend)
    for index, count in enumerate(chunks):
        net.check((count, 0 if index else None, 0))


def test_ragged_batches_mix_prompts_and_generation(backend):
    net = Net(backend)
    net.check((70, None, 3), (1, None, 0), (2, None, 5))
    net.check((1, 5, 5), (33, 0, 0), (3, None, 1), (1, 3, 3))
    net.check((1, 0, 0), (1, 1, 1), (1, None, 2), (1, 3, 3), (1, 5, 5))
    net.check((1, 2, 2), (1, 0, 0), (1, 5, 5))


@pytest.mark.parametrize("count", [1, 2, 41])
def test_a_state_that_is_only_read_can_be_gone_back_to(backend, count):
    net = Net(backend)
    net.check((9, None, 2))
    rows = net.fresh_rows(count)
    first = net.check((rows, 2, 4))
    net.check((count, 2, 0), (1, 2, 1), (1, 4, 4))
    assert same_bits(net.check((rows, 2, 2)), first)
    net.check((1, 2, 2), (1, 0, 0), (1, 1, 1))


@pytest.mark.parametrize("count", [1, 2, 41])
def test_what_a_slot_held_before_does_not_matter(backend, count):
    net = Net(backend)
    net.run((net.fresh_rows(5) * np.nan, None, 0), (net.fresh_rows(5), None, 1))
    net.check((count, None, 0), (count, None, 1))
    net.check((1, 0, 0), (1, 1, 1))


def test_padding_sequences_leave_the_first_slot_alone(backend):
    net = Net(backend, slots=12)
    net.check((9, None, 0))
    net.check(*[(1, None, slot) for slot in range(1, 12)])
    net.check(*[(2, slot, slot) for slot in range(1, 6)])
    net.check((1, 0, 0))


def test_extreme_rates_and_rows_of_zeros(backend):
    net = Net(backend)
    rows = net.fresh_rows(41)
    rows[:, net.width :] *= 60
    rows[10:13, : net.width] = 0
    rows[:, -8] = 3  # one head always learns, so that no result is all zeros
    net.check((rows, None, 0))
    assert not net.run((np.zeros_like(rows), None, 1)).any()


def test_grown_states_keep_their_contents(backend):
    net = Net(backend, slots=1)
    net.check((9, None, 0))
    net.states, net.records = backend.grow(net.states, 40 * net.net.sizes.state_bytes), {}
    net.check((1, 0, 39))
