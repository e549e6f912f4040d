"""`puna run`: answer one prompt."""

import sys
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from puna.commands import loading, options, terminal
from puna.commands.flags import flag
from puna.commands.sampling_flags import SamplingFlags
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna import Generation, Message

ALWAYS_SO = "--no-display-prompt -st --single-turn --jinja --no-context-shift"
"""llama.cpp's flags that ask for what puna does anyway."""


def run(
    prompt: options.PromptFlags,
    load: loading.LoadFlags,
    sampling_flags: SamplingFlags,
    system: Annotated[str | None, flag("-sys --system-prompt TEXT", "The system message.")] = None,
    system_file: Annotated[
        Path | None, flag("-sysf --system-prompt-file FILE", "The same, from a file.")
    ] = None,
    conversation: Annotated[
        bool | None,
        flag("--conversation/--no-conversation -cnv/-no-cnv", "Use the chat template, or continue raw text."),
    ] = None,
    predict: Annotated[
        int, flag("-n --predict --n-predict N", "The most tokens to write; -1 is no limit.", min=-2)
    ] = -1,
    context: Annotated[
        int, flag("-c --ctx-size N", "The most tokens in prompt and answer; 0 is the model's.", min=0)
    ] = 0,
    stops: Annotated[
        list[str] | None, flag("-r --reverse-prompt TEXT", "Stop before this text. Repeatable.")
    ] = None,
    special: Annotated[bool, flag("-sp --special", "Print control tokens.")] = False,
    _always_so: Annotated[bool, flag(ALWAYS_SO)] = False,
) -> None:
    """Answer a prompt, from -p, a file or standard input."""
    text, escape = _read_prompt(prompt), prompt.escape
    if system is not None and system_file is not None:
        raise PunaError("give the system message once: with -sys or -sysf")
    system = options.read_prompt(system, system_file, escape=escape)
    stops = [options.read_prompt(stop, None, escape=escape) or "" for stop in stops or ()]
    sampling = sampling_flags.sampling()
    source = load.open()
    started = perf_counter()
    with load.load(source, chat=conversation is not False) as model:
        chat = model.template is not None if conversation is None else conversation
        if system is not None and not chat:
            raise PunaError("a system message needs a chat template, and cannot go with -no-cnv")
        loading.note_long_context(model, context)
        generation = model.generate(
            _messages(system, text) if chat else text,
            max_tokens=predict if predict >= 0 else None,
            context=context or None,
            sampling=sampling,
            stop=stops,
            special=special,
        )
        load_seconds = perf_counter() - started
        _stream(generation)
        if generation.finish_reason == "length":
            full = f"the context of {context or model.context} tokens is full"
            terminal.note(
                f"Stopped: {f'-n {predict} reached' if len(generation.tokens) == predict else full}"
            )
        terminal.note(_summary(generation, load_seconds + model.runner.setup_seconds))


def _read_prompt(prompt: options.PromptFlags) -> str:
    text = prompt.read()
    if text is None and sys.stdin is not None and not sys.stdin.isatty():
        text = options.read_prompt(None, options.STDIN) or None
    if text is None:
        raise PunaError('give a prompt: puna run -p "Your question", or -f FILE, or on standard input')
    return text


def _messages(system: str | None, text: str) -> list["Message"]:
    turns = (("system", system), ("user", text))
    return [{"role": role, "content": content} for role, content in turns if content is not None]


def _stream(generation: "Generation") -> None:
    """Standard output gets the answer and nothing else, so an unfinished line is ended on standard error."""
    piece = "\n"
    try:
        for piece in generation:
            terminal.show(piece)
    finally:
        if not piece.endswith("\n"):
            terminal.note("")


def _summary(generation: "Generation", load_seconds: float) -> str:
    timing = generation.timing
    parts = [f"load {load_seconds:.2f} s"]
    if timing.prompt_tokens:
        rate = timing.prompt_tokens / timing.prompt_seconds
        parts.append(f"prompt {timing.prompt_tokens} tokens, {rate:,.1f} t/s")
    if timing.generated_tokens:
        rate = timing.generated_tokens / timing.generation_seconds
        parts.append(f"generation {len(generation.tokens)} tokens, {rate:,.1f} t/s")
    return " | ".join([*parts, f"seed {generation.seed}"])
