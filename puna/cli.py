"""Assembles the commands, and turns whatever stops one into a line and an exit code."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer._click.exceptions import ClickException  # public, as TyperException, only after typer 0.27

from puna import __version__
from puna.commands import terminal
from puna.commands.arguments import HELP, checked_arguments
from puna.commands.flags import Command, expanded
from puna.errors import PunaError

USAGE_ERROR = 2
INTERRUPTED = 130
PIPE_CLOSED = 141

COMMANDS = (
    "run",
    "serve",
    "batch",
    "bench",
    "batched-bench",
    "perplexity",
    "quantize",
    "tokenize",
    "inspect",
    "completion",
)
"""Each is a function in a module of puna.commands, both of that name."""

EXAMPLES = """\b
Examples:
  puna run                              Chat with a small starter model.
  puna run -m model.gguf -p "Why?"      Answer once.
  puna run --help                       List a command's flags.
"""
_SETTINGS: dict[str, Any] = {"help_option_names": HELP, "max_content_width": 120}


def assemble(names: Sequence[str] = COMMANDS) -> Any:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=_SETTINGS)
    app.callback(epilog=EXAMPLES)(_puna)
    for name in names:
        function = name.replace("-", "_")
        app.command(name, cls=Command)(
            expanded(getattr(import_module(f"puna.commands.{function}"), function))
        )
    return typer.main.get_command(app)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"puna {__version__}")
        raise typer.Exit


def _puna(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fast GGUF inference on CUDA and on the CPU, with llama.cpp's flags."""


def program() -> int:
    """`main`, in a process of its own. Little of what it makes is garbage, so collecting is put off."""
    gc.set_threshold(50_000)
    # NumPy's BLAS, which puna does not use, would start a thread a core that spins through the start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        return main()
    finally:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    sys.stderr = sys.stderr or io.StringIO()  # print would otherwise fall back on standard output
    if not sys.stdout:
        return _fail("standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Whatever the locale; a file name that is not UTF-8 must not cost a benchmark its results.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv) or ["--help"])
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return PIPE_CLOSED
    except ClickException as error:
        return _fail(" ".join(error.format_message().split()), USAGE_ERROR)
    except PunaError as error:
        return _fail(str(error))
    except MemoryError as error:
        return _fail(f"out of memory. {error}".strip())
    except OSError as error:
        _discard_output()
        return _fail(
            f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
        )


def _dispatch(argv: list[str]) -> int:
    group = assemble(argv[:1] if argv[0] in COMMANDS and argv[0] != "completion" else COMMANDS)
    argv = checked_arguments(group, argv)
    command, name, settings = group, "puna", _SETTINGS
    if len(group.commands) == 1:  # the group's flags, and --help, would have typer import pydantic
        command, name, settings = group.commands[argv[0]], f"puna {argv.pop(0)}", {"help_option_names": []}
    try:
        if argv == ["--help"]:
            print(command.get_help(typer.Context(command, info_name=name, **_SETTINGS)))
        else:
            with command.make_context(name, argv, **settings) as context:
                command.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    sys.stdout.flush()
    return 0


def _fail(message: str, code: int = 1) -> int:
    terminal.note(f"puna: {message}")
    return code


def _discard_output() -> None:
    """Python flushes as it exits, and would report the same failure again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
