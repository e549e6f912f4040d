"""`puna tokenize`, with llama-tokenize's flags and output."""

import sys
from typing import Annotated

import typer

from puna.commands import options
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
    from puna.models.locate import STARTER, open_model
    from puna.models.tokenizer import Tokenizer

    if stdin and binary_file:
        raise PunaError("give the prompt once: with -bf or --stdin")
    text = options.read_prompt(prompt, file, options.STDIN if stdin else binary_file, escape=escape)
    if text is None:
        raise PunaError("give a text with -p, -f, -bf or --stdin")
    if model is None and repo is None:
        print(f"No model given: using {STARTER}", file=sys.stderr)
    tokenizer = Tokenizer(open_model(model, repo, offline=offline))
    tokens = tokenizer.encode(text, add_bos=not no_bos, parse_special=not no_parse_special)

    out = sys.stdout.buffer
    if ids:
        out.write(f"{tokens}\n".encode())
    else:
        out.writelines(b"%6d -> '%b'\n" % (token, tokenizer.piece(token, special=True)) for token in tokens)
    if show_count:
        out.write(b"Total number of tokens: %d\n" % len(tokens))
    out.flush()
