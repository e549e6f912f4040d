"""Checks the command line before typer does, which would read an unknown -mli as -m li."""

import re
from difflib import get_close_matches
from typing import Any

import typer
from typer._click.exceptions import UsageError

HELP = ("-h", "--help")
IMPLIED = {"-fa": "on", "--flash-attn": "on"}
"""Flags that older scripts give without a value."""


def checked_arguments(group: Any, argv: list[str]) -> list[str]:
    """`argv` as typer should see it: known flags only, with hyphens for the underscores in long ones."""
    name, *rest = argv
    if (command := group.commands.get(name)) is None:
        return argv
    takes_value: dict[str, bool] = {}
    for parameter in command.params:
        if isinstance(parameter, typer.core.TyperOption):
            takes_value |= dict.fromkeys(parameter.opts + parameter.secondary_opts, not parameter.is_flag)
    checked = [name]
    while rest and rest[0] != "--":
        word = rest.pop(0)
        if not word.startswith("-") or word == "-":
            checked.append(word)
            continue
        flag, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        if flag in HELP:
            return [name, "--help"]
        if flag not in takes_value:
            close = get_close_matches(flag, takes_value, n=1, cutoff=0.85)
            advice = f"did you mean {close[0]}?" if close else f"see `puna {name} --help`"
            raise UsageError(f"{name} does not support the flag {flag}; {advice}")
        checked.append(flag + equals + value)
        if takes_value[flag] and not equals:
            if flag in IMPLIED and (not rest or re.match("--?[a-z]", rest[0])):
                checked.append(IMPLIED[flag])
            elif rest:
                checked.append(rest.pop(0))
    return checked + rest
