"""`puna tokenize`, with llama-tokenize's flags and output."""

import sys
from typing import Annotated

import typer

from puna.commands import loading, options, terminal
from puna.errors import PunaError


def tokenize(
    model: options.ModelPath = None,
    repo: options.Repo = None,
    offline: options.Offline = False,
    prompt: options.Prompt = None,
    file: options.PromptFile = None,
    binary_file: options.BinaryFile = None,
    escape: options.Escape = True,
    stdin: Annotated[
        bool, typer.Option("--stdin", help="The prompt, from standard input byte for byte.")
    ] = False,
    ids: Annotated[bool, typer.Option("--ids", help="Print only the ids, as a list.")] = False,
    no_bos: Annotated[bool, typer.Option("--no-bos", help="Do not add BOS.")] = False,
    no_parse_special: Annotated[
        bool, typer.Option("--no-parse-special", help="Read control tokens as text.")
    ] = False,
    show_count: Annotated[
        bool, typer.Option("--show-count", help="Also print the number of tokens.")
    ] = False,
    _log_disable: Annotated[bool, typer.Option("--log-disable", hidden=True)] = False,
) -> None:
    """Show the tokens of a text."""
    from puna.models.tokenizer import Tokenizer

    if stdin and binary_file:
        raise PunaError("give the prompt once: with -bf or --stdin")
    text = options.read_prompt(prompt, file, options.STDIN if stdin else binary_file, escape=escape)
    if text is None:
        raise PunaError("give a text with -p, -f, -bf or --stdin")
    tokenizer = Tokenizer(loading.open_named(model, repo, offline))
    tokens = tokenizer.encode(text, add_bos=not no_bos, parse_special=not no_parse_special)

    if ids:
        output = f"{tokens}\n".encode()
    else:
        output = b"".join(
            b"%6d -> '%b'\n" % (token, tokenizer.piece(token, special=True)) for token in tokens
        )
    if show_count:
        output += b"Total number of tokens: %d\n" % len(tokens)
    if sys.stdout.isatty():
        terminal.show(output.decode(errors="backslashreplace"))
    else:
        sys.stdout.buffer.write(output)
