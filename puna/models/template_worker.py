"""The program that renders a chat template, which is code from a stranger.

Jinja's sandbox keeps a template away from Python, but `9 ** 9 ** 9` or `"a" | center(10 ** 10)` is one step
that nothing in the same process could interrupt. So templates run here, under limits on time and memory.

A request is a line of JSON, {"template", "variables", "seconds"}. The reply is {"text"} or {"error"}. When
time is up, the process exits. It imports nothing from puna, so that it starts quickly.
"""

import faulthandler
import json
import sys
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY_BYTES = 256 << 20
MAX_ADDED_CHARACTERS = 1 << 20
"""How far the text may exceed twice the size of the request."""


class _Generation(Extension):
    """{% generation %} marks the assistant's words for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@cache
def _compile(template: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment.from_string(template)


def _answer(line: bytes) -> dict[str, str]:
    try:
        request = json.loads(line)
        faulthandler.dump_traceback_later(request["seconds"], exit=True)  # its thread needs no GIL
        text = _compile(request["template"]).render(request["variables"])
    except TemplateSyntaxError as error:
        return {"error": f"line {error.lineno}: {error.message}"}
    except MemoryError:
        return {"error": f"it needs more than {MAX_MEMORY_BYTES >> 20} MiB of memory"}
    except Exception as error:
        return {"error": str(error)[:300] or type(error).__name__}
    finally:
        faulthandler.cancel_dump_traceback_later()
    if len(text) > 2 * len(line) + MAX_ADDED_CHARACTERS:
        return {"error": f"it wrote {len(text)} characters, far more than the messages hold"}
    return {"text": text}


def main() -> None:
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if not 0 <= soft <= MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, hard))
    for line in sys.stdin.buffer:
        print(json.dumps(_answer(line)), flush=True)


if __name__ == "__main__":
    main()
