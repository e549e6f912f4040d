"""`puna serve`: answer requests over HTTP, as OpenAI's API does."""

import os
from pathlib import Path
from typing import Annotated

from puna.commands import options, terminal
from puna.commands.answering import Alias, needing, set_up
from puna.commands.chat_flags import ChatFlags
from puna.commands.flags import flag
from puna.commands.loading import ParallelFlags
from puna.commands.sampling_flags import AnswerFlags, SamplingFlags
from puna.errors import PunaError

KEY_VARIABLE = "PUNA_API_KEY"


def serve(
    *,
    host: Annotated[str, flag("--host ADDRESS", "Where to listen; 0.0.0.0 is everywhere.")] = "127.0.0.1",
    port: Annotated[int, flag("--port N", "0 picks a free one.", min=0, max=65535)] = 8080,
    key: Annotated[
        str | None,
        flag("--api-key KEYS", f"Require one of these, comma-separated. Default: ${KEY_VARIABLE}."),
    ] = None,
    key_file: Annotated[Path | None, flag("--api-key-file FILE", "The same, one a line.")] = None,
    alias: Alias = None,
    max_queue: Annotated[int, flag("--max-queue N", "The most choices running or waiting.", min=1)] = 256,
    max_mib: Annotated[int, flag("--max-request-mib N", "The largest request.", min=1)] = 4,
    load: ParallelFlags,
    answer: AnswerFlags,
    sampling: SamplingFlags,
    chat: ChatFlags,
) -> None:
    """Serve OpenAI's chat and completions API. The flags about answers are defaults for requests.

    Examples:
      puna serve -m model.gguf
      puna serve -m model.gguf --host 0.0.0.0 --api-key-file keys.txt
    """
    keys = _keys(key, key_file)
    with needing("serve"):
        from puna.server import app

    setup = set_up(load, chat, sampling, answer, alias)
    with app.listen(host, port) as listener:
        if not keys and not app.is_loopback(listener):
            terminal.note("Warning: there is no API key, so anyone who can reach this address can use it")
        responder = setup.responder(setup.open())
        with responder.model:
            terminal.note(f"Serving {setup.defaults.name} at {app.url_of(listener)}/v1")
            app.Server(responder, keys, max_mib << 20, max_queue).run([listener])


def _keys(given: str | None, file: Path | None) -> list[str]:
    """A source that is named but empty is a mistake, and must not leave the server open."""
    sources = {}
    if given is not None:
        sources["--api-key"] = given.split(",")
    if file is not None:
        lines = (options.read_prompt(None, file) or "").splitlines()
        sources[str(file)] = [line for line in lines if not line.lstrip().startswith("#")]
    if not sources and KEY_VARIABLE in os.environ:
        sources[KEY_VARIABLE] = os.environ[KEY_VARIABLE].split(",")
    keys = []
    for source, words in sources.items():
        if not (found := [word.strip() for word in words if word.strip()]):
            raise PunaError(f"{source} holds no API key")
        if not all(key.isascii() and key.isprintable() for key in found):
            raise PunaError(f"{source}: an API key should be printable ASCII, since it goes in a header")
        keys += found
    return keys
