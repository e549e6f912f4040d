"""`puna batch`: answer a file of requests."""

import hashlib
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer

from puna.commands import terminal
from puna.commands.answering import Alias, Setup, needing, set_up
from puna.commands.chat_flags import ChatFlags
from puna.commands.flags import flag
from puna.commands.loading import ParallelFlags
from puna.commands.sampling_flags import AnswerFlags, SamplingFlags
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.server.batch_files import Output
    from puna.server.responder import Responder

LOG_SECONDS = 30
"""Between lines of progress, where there is no terminal for a bar."""
_SHAPING = ("key_type", "value_type", "quantize")
"""The flags of loading that change answers by more than rounding."""


def batch(
    requests: Annotated[Path, typer.Argument(metavar="IN", help="A JSON request on each line.")],
    results: Annotated[Path, typer.Argument(metavar="OUT", help="Gets a JSON record for each, in order.")],
    *,
    ray: Annotated[bool, flag("--ray", "Run on Ray Data: at $RAY_ADDRESS, or on this machine.")] = False,
    alias: Alias = None,
    load: ParallelFlags,
    answer: AnswerFlags,
    sampling: SamplingFlags,
    chat: ChatFlags,
) -> None:
    """Answer a JSONL file of requests. If it is stopped, the same command resumes.

    Examples:
      puna batch -m model.gguf questions.jsonl answers.jsonl
      puna batch -m model.gguf questions.jsonl answers.jsonl -n 256 --temp 0 --ray
    """
    from puna.models.fingerprint import fingerprint, sampled_fingerprint
    from puna.server.batch import answer_lines
    from puna.server.batch_files import open_output, read_lines

    on_ray = _ray(requests, load) if ray else None
    setup = set_up(load, chat, sampling, answer, alias)
    with ExitStack() as stack:
        file, total = stack.enter_context(requests.open("rb")), None
        if file.seekable():
            total = sum(1 for _ in read_lines(file))
            file.seek(0)
        source = setup.open()
        settings = _settings_key(setup, fingerprint(source))
        output = stack.enter_context(open_output(results, file))
        older = [_settings_key(setup, sampled_fingerprint(source))] if results.stat().st_size else []
        lines = output.resume(read_lines(file), settings, *older)
        if output.records:
            terminal.note(f"{results} has {output.records:,} records already")
        elif total == 0:
            terminal.note(f"{requests} has no requests")
        if output.records != total:
            if on_ray:
                portable = replace(setup, load=_anywhere(load), chat=_anywhere(chat))
                todo = range(output.records, total or 0)
                steps = on_ray(partial(_on_worker, portable, settings), settings, requests, todo)
            else:
                responder = setup.responder(source)
                stack.enter_context(responder.model)
                steps = answer_lines(responder, settings, lines)
            _write(stack.enter_context(closing(steps)), output, total)
    if output.errors:
        failures = f"{output.errors:,} of {output.records:,} lines failed, the first at {output.first_error}"
        if output.errors == output.records:
            raise PunaError(failures)
        terminal.note(failures)


def _ray(requests: Path, load: ParallelFlags) -> Any:
    if requests.exists() and not requests.is_file():
        raise PunaError(f"--ray reads {requests} in parts, so it should be a regular file")
    if load.device.lower().startswith("cuda"):
        raise PunaError("Ray picks the GPUs, so --ray goes only with -dev auto or -dev none")
    # Ray reads these as it is imported. The last keeps an instance that puna starts on loopback.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with needing("ray"):
        from puna.server.cluster import answer_on_ray
    return partial(answer_on_ray, gpus=load.device.lower() == "auto" and load.gpu_layers != "0")


def _anywhere(flags: Any) -> Any:
    """With paths that do not depend on the working directory."""
    paths = {name: path for name, path in vars(flags).items() if isinstance(path, Path) and path.exists()}
    return replace(flags, **{name: path.absolute() for name, path in paths.items()})


def _on_worker(setup: Setup, settings: str, cores: int) -> "Responder":
    from puna.models.fingerprint import fingerprint

    source = setup.open()
    if _settings_key(setup, fingerprint(source)) != settings:
        raise PunaError(f"{source.path} is not the same model as on the machine that started the job")
    threads = setup.load.threads if setup.load.threads > 0 else cores
    return replace(setup, load=replace(setup.load, threads=threads)).responder(source)


def _settings_key(setup: Setup, model: str) -> str:
    """Of all that shapes the answers, but not of where the model's file is or what it runs on."""
    defaults = setup.defaults
    given = vars(defaults.sampling) | vars(defaults) | {name: getattr(setup.load, name) for name in _SHAPING}
    given |= {"model": model, "name": None, "sampling": None}
    digest = hashlib.sha256(ascii(sorted(item for item in given.items() if item[1] is not None)).encode())
    for path, scale in setup.load.adapters:
        with open(path, "rb") as adapter:
            digest.update(f"{hashlib.file_digest(adapter, 'sha256').hexdigest()} {scale}".encode())
    return digest.hexdigest()[:8]


def _write(steps: Iterable[list[bytes]], output: "Output", total: int | None) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    started = logged = monotonic()
    records, tokens = output.records, output.tokens

    def rate() -> str:
        return f"{(output.tokens - tokens) / max(monotonic() - started, 1e-3):,.0f} t/s"

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2)
    task = bar.add_task("", total=total, completed=records)
    with bar if sys.stderr.isatty() else ExitStack():
        for due in filter(None, steps):
            output.write(due)
            bar.update(task, completed=output.records, description=rate())
            if not sys.stderr.isatty() and monotonic() > logged + LOG_SECONDS:
                logged = monotonic()
                terminal.note(f"{output.records:,}{f' of {total:,}' if total else ''} lines, {rate()}")
    work = f"{output.records - records:,} lines, {output.tokens - tokens:,} tokens"
    terminal.note(f"{work} in {monotonic() - started:.2f} s: {rate()}")
