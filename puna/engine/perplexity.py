"""Scores a text in llama-perplexity's way: in separate chunks, of which only the second half counts."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from puna.engine.hold import Feed, chunked
from puna.engine.model import Model
from puna.errors import PunaError
from puna.kernels.scoring import Distributions

MIN_CONTEXT = 3

Chunks = NDArray[np.int32]
"""Token ids, one row a chunk."""
Scores = NDArray[np.void]
"""One `SCORE_TYPE` a scored token."""


def scored_positions(context: int) -> int:
    """Those from the middle on, but for the last, whose next token is not in the chunk."""
    return context - 1 - context // 2


def cut_into_chunks(model: Model, text: str, context: int) -> Chunks:
    """What is left over is dropped."""
    if context < MIN_CONTEXT:
        raise PunaError(f"a context of {context} has nothing to score; it should be at least {MIN_CONTEXT}")
    tokens = model.tokenizer.encode(text)
    if len(tokens) < 2 * context:
        raise PunaError(
            f"the text has {len(tokens)} tokens, and a context of {context} needs {2 * context}; "
            "give a longer text or lower -c"
        )
    return np.array(tokens[: len(tokens) // context * context], np.int32).reshape(-1, context)


def score_chunks(
    model: Model, chunks: Chunks, base: Distributions | None = None, save: BinaryIO | None = None
) -> Iterator[Scores]:
    """The scores of each chunk in turn: beside `base`, if given. `save` receives the distributions."""
    runner, context, bos = model.runner, chunks.shape[1], model.tokenizer.encode("")
    scored, together, done = scored_positions(context), max(1, model.step_tokens // context), 0
    for group in (chunks[first : first + together] for first in range(0, len(chunks), together)):
        targets, scores = group[:, -scored:].ravel().tolist(), []
        runner.cache.provide([context] * len(group), model.step_tokens)
        with ExitStack() as holds:
            feeds = [
                Feed(holds.enter_context(runner.cache.hold()), bos + chunk[len(bos) : -1].tolist(), scored)
                for chunk in group
            ]
            for step in chunked(feeds, model.step_tokens):
                logits = runner.forward(step)
                if count := sum(span.logits for span in step):
                    beside = None if base is None else base[done : done + count]
                    result = runner.backend.score(logits, targets[:count], beside, keep=save is not None)
                    _check(result.scores, done // scored + 1)
                    if save is not None:
                        save.write(result.distributions.view(np.uint8).data)
                    scores.append(result.scores)
                    targets, done = targets[count:], done + count
        yield from np.concatenate(scores).reshape(len(group), scored)


def _check(scores: Scores, chunk: int) -> None:
    if not np.isfinite(scores["loss"]).all():
        raise PunaError(
            f"the logits of chunk {chunk} are NaN or infinite; the model's weights may be damaged"
        )
    if not np.isfinite(scores["base_loss"] + scores["divergence"]).all():
        raise PunaError(f"the base's predictions for chunk {chunk} are NaN or infinite; write it again")
