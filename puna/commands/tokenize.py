"""`puna tokenize`, with llama-tokenize's flags and output."""

import sys
from dataclasses import replace
from typing import Annotated

from puna.commands import loading, options, terminal
from puna.commands.flags import flag
from puna.errors import PunaError
from puna.text_file import STDIN


def tokenize(
    model: loading.ModelFlags,
    prompt: options.PromptFlags,
    stdin: Annotated[bool, flag("--stdin", "The prompt, from standard input byte for byte.")] = False,
    ids: Annotated[bool, flag("--ids", "Print only the ids, as a list.")] = False,
    no_bos: Annotated[bool, flag("--no-bos", "Do not add BOS.")] = False,
    no_parse_special: Annotated[bool, flag("--no-parse-special", "Read control tokens as text.")] = False,
    show_count: Annotated[bool, flag("--show-count", "Also print the number of tokens.")] = False,
    _log_disable: Annotated[bool, flag("--log-disable")] = False,
) -> None:
    """Show the tokens of a text.

    Examples:
      puna tokenize -m model.gguf -p "Hello world"
      puna tokenize -m model.gguf -f prompt.txt --ids --show-count
    """
    from puna.models.tokenizer import Tokenizer

    if stdin and prompt.binary_file:
        raise PunaError("give the prompt once: with -bf or --stdin")
    text = (replace(prompt, binary_file=STDIN) if stdin else prompt).read()
    if text is None:
        raise PunaError("give a text with -p, -f, -bf or --stdin")
    tokenizer = Tokenizer(model.open())
    tokens = tokenizer.encode(text, add_bos=not no_bos, parse_special=not no_parse_special)

    if ids:
        output = f"{tokens}\n".encode()
    else:
        lines = {t: b"%6d -> '%b'\n" % (t, tokenizer.piece(t, special=True)) for t in set(tokens)}
        output = b"".join(map(lines.__getitem__, tokens))
    if show_count:
        output += b"Total number of tokens: %d\n" % len(tokens)
    if sys.stdout.isatty():
        terminal.show(output.decode(errors="backslashreplace"))
    else:
        sys.stdout.buffer.write(output)
