"""`puna inspect`: what a model holds, and the memory that it needs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from puna.commands import loading, terminal
from puna.commands.flags import flag
from puna.errors import PunaError


def inspect(
    model: loading.ModelFlags,
    path: Annotated[Path | None, typer.Argument(metavar="PATH", help="The same as -m.")] = None,
    context: Annotated[
        int, flag("-c --ctx-size N", "Tokens in the cache; 0 is the model's.", min=0, max=2**31)
    ] = 0,
    key_type: Annotated[str, flag("-ctk --cache-type-k TYPE", f"Of keys: {loading.CACHE_HELP}")] = "f16",
    value_type: Annotated[str, flag("-ctv --cache-type-v TYPE", "Of values, likewise.")] = "f16",
    whole: Annotated[bool, flag("--all", "Show every tensor, and long values in full.")] = False,
    as_json: Annotated[bool, flag("--json", "Print one JSON object.")] = False,
) -> None:
    """Show a model's metadata, tensors and memory need.

    Examples:
      puna inspect model.gguf -c 32768 -ctk q8_0 -ctv q8_0
      puna inspect model.gguf --json | jq -r '.metadata["tokenizer.chat_template"]'
    """
    from puna.commands.inspect_report import as_text, facts_of
    from puna.kernels.formats.cache import cache_type
    from puna.models.locate import open_to_inspect

    if path and model.path:
        raise PunaError("give the model once: as an argument or with -m")
    model = replace(model, path=path or model.path)
    types = cache_type(key_type), cache_type(value_type)
    if model.path is None and model.repo is None:
        raise PunaError("give a model: puna inspect model.gguf, or -hf OWNER/NAME")
    if str(model.path).startswith("random:"):
        source, problem = model.open(), None
    else:
        source, problem = open_to_inspect(model.path, model.repo, offline=model.offline)
    facts = facts_of(source, problem, context or None, *types, whole)
    terminal.show(json.dumps(facts, indent=2) + "\n" if as_json else as_text(facts, whole))
