"""`puna perplexity`, with llama-perplexity's flags, chunks and files."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from puna.commands import loading, options, terminal
from puna.commands.flags import flag
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.engine.perplexity import Scores

DEFAULT_CONTEXT = 512


def perplexity(
    load: loading.LoadFlags,
    file: Annotated[Path | None, flag("-f --file FILE", "The text to score.")] = None,
    context: Annotated[int | None, flag("-c --ctx-size N", "Tokens in a chunk. Default: 512.")] = None,
    limit: Annotated[int, flag("--chunks N", "The most chunks to score; -1 is all.", min=-1)] = -1,
    base_path: Annotated[
        Path | None,
        flag("--kl-divergence-base --save-all-logits FILE", "Write the predictions to this file."),
    ] = None,
    compare: Annotated[
        bool, flag("--kl-divergence", "Read that file instead, and compare the model with it.")
    ] = False,
) -> None:
    """Score a model on a text, or against another model.

    Examples:
      puna perplexity -m model.gguf -f text.txt --chunks 16
      puna perplexity -m f16.gguf -f text.txt --kl-divergence-base base.kld
      puna perplexity -m q4.gguf --kl-divergence-base base.kld --kl-divergence
    """
    from puna.engine.logits_file import read_base, writing_base
    from puna.engine.perplexity import cut_into_chunks, score_chunks

    if compare and base_path is None:
        raise PunaError("--kl-divergence needs --kl-divergence-base FILE, written from the base model")
    if limit == 0:
        raise PunaError("--chunks should be at least 1, or -1 for all")
    text = "" if compare else _read_text(file)
    source = load.open()
    vocabulary, base, save = len(source.texts("tokenizer.ggml.tokens")), None, None
    length = DEFAULT_CONTEXT if context is None else context
    if compare and base_path:
        chunks, base = read_base(base_path, vocabulary)
        if context not in (None, length := chunks.shape[1]):
            raise PunaError(f"{base_path}: written with -c {length}, not {context}")
        if file is not None:
            terminal.note(f"The text comes from {base_path}, so {file} is not read")
    with ExitStack() as stack:
        model = stack.enter_context(load.load(source, context=max(length, 0)))
        if not compare:
            chunks = cut_into_chunks(model, text, length)
        chunks = chunks[:limit] if limit > 0 else chunks
        loading.note_long_context(model, length)
        if base_path and not compare:
            save = stack.enter_context(writing_base(base_path, chunks, vocabulary))
        started = perf_counter()
        _report(score_chunks(model, chunks, base, save), len(chunks), compare)
        seconds = perf_counter() - started
        terminal.note(f"{len(chunks)} chunks of {chunks.shape[1]} tokens, {chunks.size / seconds:,.1f} t/s")


def _read_text(file: Path | None) -> str:
    """Only the last LF goes, as in llama-perplexity, or the two programs' figures would not compare."""
    if (text := options.read_prompt(None, None, file)) is None:
        raise PunaError("give the text to score with -f FILE")
    for sign, name in (text.startswith("\ufeff"), "a byte order mark"), ("\r\n" in text, "CRLF line ends"):
        if sign:
            terminal.note(f"{file} has {name}, which will be scored as text, as in llama-perplexity")
    return text.removesuffix("\n")


def _report(chunks: Iterator["Scores"], count: int, compare: bool) -> None:
    import numpy as np

    from puna.commands import perplexity_report as report

    running = report.running_comparison if compare else report.running_perplexity
    parts = []
    with terminal.progress("Scoring", count) as advance:
        for part in chunks:
            parts.append(part)
            advance(running(len(parts), scores := np.concatenate(parts)))
    terminal.show(report.final_comparison(scores) if compare else report.final_perplexity(scores))
