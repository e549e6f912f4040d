"""`puna run`: answer one prompt."""

import sys
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

import typer

from puna.commands import loading, options, terminal
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna import Generation, Message

RANDOM_SEEDS = (-1, 2**32 - 1)
ALWAYS_SO = (
    "--no-display-prompt",
    "-st",
    "--single-turn",
    "--jinja",
    "--no-context-shift",
    "--no-warmup",
    "--mmap",
    "--no-mmap",
)
"""llama.cpp's flags that ask for what puna does anyway."""


def run(
    path: options.ModelPath = None,
    repo: options.Repo = None,
    offline: options.Offline = False,
    prompt: options.Prompt = None,
    file: options.PromptFile = None,
    binary_file: options.BinaryFile = None,
    escape: options.Escape = True,
    system: Annotated[
        str | None, typer.Option("-sys", "--system-prompt", metavar="TEXT", help="The system message.")
    ] = None,
    system_file: Annotated[
        Path | None,
        typer.Option(
            "-sysf", "--system-prompt-file", metavar="FILE", help="The system message, from a file."
        ),
    ] = None,
    conversation: Annotated[
        bool | None,
        typer.Option(
            "--conversation/--no-conversation",
            "-cnv/-no-cnv",
            help="Use the chat template, or continue raw text. By default, the template if there is one.",
        ),
    ] = None,
    predict: Annotated[
        int,
        typer.Option(
            "-n",
            "--predict",
            "--n-predict",
            min=-2,
            metavar="N",
            help="The most tokens to write; -1 is no limit.",
        ),
    ] = -1,
    context: Annotated[
        int,
        typer.Option(
            "-c",
            "--ctx-size",
            min=0,
            metavar="N",
            help="The most tokens in prompt and answer; 0 is the model's.",
        ),
    ] = 0,
    stops: Annotated[
        list[str] | None,
        typer.Option("-r", "--reverse-prompt", metavar="TEXT", help="Stop before this text. Repeatable."),
    ] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Never draw an end token.")] = False,
    special: Annotated[bool, typer.Option("-sp", "--special", help="Print control tokens.")] = False,
    temperature: Annotated[
        float | None,
        typer.Option(
            "--temp", "--temperature", metavar="X", help="0 is greedy. Default: the model's, or 0.8."
        ),
    ] = None,
    top_k: Annotated[
        int | None, typer.Option("--top-k", metavar="N", help="0 is off. Default: the model's, or 40.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option("--top-p", metavar="X", help="1 is off. Default: the model's, or 0.95.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option("--min-p", metavar="X", help="0 is off. Default: the model's, or 0.05.")
    ] = None,
    seed: Annotated[int, typer.Option("-s", "--seed", metavar="N", help="-1 picks one at random.")] = -1,
    device: loading.Device = "auto",
    gpu_layers: loading.GpuLayers = "auto",
    threads: loading.Threads = -1,
    batch: loading.Batch = 2048,
    micro_batch: loading.MicroBatch = 512,
    flash: loading.FlashAttention = "auto",
    key_type: loading.KeyType = "f16",
    value_type: loading.ValueType = "f16",
    _always_so: Annotated[bool, typer.Option(*ALWAYS_SO, hidden=True)] = False,
) -> None:
    """Answer a prompt, from -p, a file or standard input."""
    text = _read_prompt(prompt, file, binary_file, escape)
    if system is not None and system_file is not None:
        raise PunaError("give the system message once: with -sys or -sysf")
    system = options.read_prompt(system, system_file, escape=escape)
    stops = [options.read_prompt(stop, None, escape=escape) or "" for stop in stops or ()]
    cache = loading.check_attention(flash, key_type, value_type)
    layers = loading.gpu_layers(gpu_layers)

    from puna import Sampling

    sampling = Sampling(temperature, top_k, top_p, min_p, None if seed in RANDOM_SEEDS else seed, ignore_eos)
    source = loading.open_named(path, repo, offline)
    started = perf_counter()
    step_tokens = min(batch, micro_batch)
    with loading.load_on(
        source, device, layers, threads, step_tokens, cache, chat=conversation is not False
    ) as model:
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


def _read_prompt(prompt: str | None, file: Path | None, binary_file: Path | None, escape: bool) -> str:
    text = options.read_prompt(prompt, file, binary_file, escape=escape)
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
