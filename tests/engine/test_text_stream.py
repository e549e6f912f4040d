import random
from itertools import pairwise

import pytest

from puna.engine.text_stream import TextStream


def stream(pieces, stops=()):
    text, shown = TextStream(stops), []
    for index, piece in enumerate(pieces):
        shown.append(text.add(piece, last=index == len(pieces) - 1))
        if text.stopped:
            break
    return shown, text.stopped


@pytest.mark.parametrize(
    ("pieces", "stops", "shown", "stopped"),
    [
        ([b"\xe4\xb8", b"\xad"], [], ["", "\u4e2d"], False),
        ([b"a\xff", b"\xe4"], [], ["a\ufffd", "\ufffd"], False),
        ([b"?\n", b"more"], ["\n"], ["?"], True),
        ([b" Tom", b"!", b" Tom"], ["Tom:"], [" ", "Tom!", " Tom"], False),
        ([b" To", b"m", b": hi"], ["Tom:"], [" ", "", ""], True),
        ([b"aa", b"ab"], ["aab"], ["", "a"], True),
        ([b"x\xe4", b"\xb8\xad"], ["\u4e2d"], ["x", ""], True),
    ],
)
def test_characters_and_stops_that_span_tokens(pieces, stops, shown, stopped):
    assert stream(pieces, stops) == (shown, stopped)


def test_the_text_does_not_depend_on_where_tokens_end():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("ab\u4e2d", k=12))
        stops = ["".join(rng.choices("ab\u4e2d", k=rng.randint(2, 5))) for _ in range(2)]
        expected = text
        for end in range(len(text), 0, -1):
            if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(lengths)]
        data = text.encode()
        cuts = [0, *sorted(rng.sample(range(len(data)), 4)), len(data)]
        shown, stopped = stream([data[a:b] for a, b in pairwise(cuts)], stops)
        assert ("".join(shown), stopped) == (expected, expected != text)
