"""`puna bench`, with llama-bench's flags, timing and output."""

import os
import sys
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from puna.commands import loading, sweeps, terminal
from puna.commands.flags import flag
from puna.commands.sweeps import Values
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.engine.model import Model
    from puna.engine.timing import Test
    from puna.kernels.limits import Limits


def bench(
    paths: Annotated[
        Values, flag("-m --model PATH", "A GGUF file, a folder, or random:llama-8b:Q4_K_M.")
    ] = None,
    repos: Annotated[Values, flag("-hf -hfr --hf-repo REPO[:QUANT]", "A Hugging Face repository.")] = None,
    offline: Annotated[bool, flag("--offline", "Use only models that are in the cache.")] = False,
    prompts: Annotated[Values, flag("-p --n-prompt N", "Prompt tokens. Default: 512.")] = None,
    generated: Annotated[Values, flag("-n --n-gen N", "Generated tokens. Default: 128.")] = None,
    pairs: Annotated[Values, flag("-pg P,G", "A prompt, then generation. Repeatable.")] = None,
    sampled: Annotated[
        Values, flag("-ns --n-sampled N", "Tokens generated, sampled and turned into text.")
    ] = None,
    depths: Annotated[Values, flag("-d --n-depth N", "Tokens in the cache first. Default: 0.")] = None,
    batches: Annotated[Values, flag("-b --batch-size N", "Logical batch. Default: 2048.")] = None,
    micro_batches: Annotated[Values, flag("-ub --ubatch-size N", "One step. Default: 512.")] = None,
    threads: Annotated[Values, flag("-t --threads N", "CPU threads. Default: one a core.")] = None,
    gpu_layers: Annotated[Values, flag("-ngl --n-gpu-layers N", "Default: -1, what fits.")] = None,
    cpu_experts: Annotated[
        Values, flag("-ncmoe --n-cpu-moe N", "Layers whose experts stay on the CPU.")
    ] = None,
    devices: Annotated[Values, flag("-dev --device NAME", "auto, none or CUDA0.")] = None,
    flash: Annotated[Values, flag("-fa --flash-attn on|auto", "Always on.")] = None,
    key_types: Annotated[Values, flag("-ctk --cache-type-k TYPE", loading.CACHE_HELP)] = None,
    value_types: Annotated[Values, flag("-ctv --cache-type-v TYPE", "Likewise.")] = None,
    quantize: Annotated[str | None, flag("--quantize TYPE", "Quantize while loading.")] = None,
    repetitions: Annotated[int, flag("-r --repetitions N", "Timed runs of each test.", min=1)] = 5,
    output: Annotated[str, flag("-o --output FORMAT", "md, csv, json, jsonl, sql or none.")] = "md",
    error_output: Annotated[str, flag("-oe --output-err FORMAT", "The same, on standard error.")] = "none",
    show_limits: Annotated[
        bool, flag("--limits", "Add GB/s, TFLOP/s and the share of the device's measured limit.")
    ] = False,
    delay: Annotated[int, flag("--delay SECONDS", "A pause before each test.", min=0, max=86400)] = 0,
    no_warmup: Annotated[bool, flag("--no-warmup", "Skip the untimed run.")] = False,
    progress: Annotated[bool, flag("--progress", "Name each test as it starts.")] = False,
) -> None:
    """Time prompt processing and generation.

    Every setting takes lists (16,32) and ranges (1-8, 0-4096+1024, 16-2048*2), and all combinations run.

    Examples:
      puna bench -m model.gguf
      puna bench -m random:llama-1b:Q4_K_M -p 512 -n 0 -ub 16-256*4 -o jsonl > results.jsonl
    """
    from puna.commands import bench_rows, bench_tables
    from puna.engine.devices import gpu_index
    from puna.engine.timing import steps_of, time_test
    from puna.engine.work import work_of
    from puna.kernels.formats.cache import cache_type
    from puna.models.architectures import describe

    tests = _tests(prompts, generated, pairs, sampled, depths)
    placements: dict[str, list[Any]] = {
        "devices": sweeps.words(devices, "auto"),
        "n_gpu_layers": _gpu_layers(gpu_layers),
        "n_cpu_moe": sweeps.numbers("-ncmoe", cpu_experts, "0"),
        "n_threads": sweeps.numbers("-t", threads, "-1", low=-1),
        "type_k": [cache_type(word).name for word in sweeps.words(key_types, "f16")],
        "type_v": [cache_type(word).name for word in sweeps.words(value_types, "f16")],
    }
    settings: dict[str, list[Any]] = {
        "n_batch": sweeps.numbers("-b", batches, "2048", low=1),
        "n_ubatch": sweeps.numbers("-ub", micro_batches, "512", low=1),
        "flash_attn": [loading.flash_attention(word) for word in sweeps.words(flash, "auto")],
    }
    swept = placements | settings
    varied = {field for field, values in swept.items() if values != [bench_rows.DEFAULTS[field]]}
    tables = [
        bench_tables.table(name, stream, varied)
        for name, stream in ((output, sys.stdout), (error_output, sys.stderr))
    ]
    sources = [loading.open_named(Path(path), None, offline) for path in _models(paths)]
    sources += [loading.open_named(None, repo, offline) for repo in _models(repos)]
    sources = sources or [loading.open_named(None, None, offline)]
    for device in swept["devices"]:
        gpu_index(device)  # no refusal should come after an hour of timing
    for source in sources:
        describe(source)

    limits: dict[str, Limits] = {}
    with ExitStack() as closing:
        for table in tables:
            closing.callback(table.close)
        for source, placement in product(sources, product(*placements.values())):
            device, layers, experts, thread_count, key_type, value_type = placement
            flags = loading.LoadFlags(
                device=device,
                gpu_layers=str(layers),
                cpu_experts=experts if cpu_experts else None,
                threads=thread_count,
                batch=max(settings["n_batch"]),
                micro_batch=max(settings["n_ubatch"]),
                key_type=key_type,
                value_type=value_type,
                quantize=quantize,
            )
            with flags.load(source, context=max(test.length for test in tests)) as model:
                if show_limits and model.device not in limits:
                    limits[model.device] = _measure_limits(model)
                for values, test in product(product(*settings.values()), tests):
                    chosen = dict(zip(swept, (*placement, *values), strict=True))
                    row = bench_rows.describe_test(model, chosen, test, mark_sampled=bool(sampled))
                    if progress:
                        terminal.note(f"{bench_tables.label(row)}, -ub {row['n_ubatch']}")
                    time.sleep(delay)
                    sizes = chosen["n_batch"], chosen["n_ubatch"]
                    row |= bench_rows.speeds(test, time_test(model, test, *sizes, repetitions, not no_warmup))
                    if show_limits:
                        work = work_of(model, steps_of(model, test, *sizes))
                        row |= bench_rows.shares(row, work, limits[model.device])
                    for table in tables:
                        table.add(row)


def _tests(
    prompts: Values, generated: Values, pairs: Values, sampled: Values, depths: Values
) -> list["Test"]:
    from puna.engine.timing import Test

    tests = [Test(count, 0) for count in sweeps.numbers("-p", prompts, "512")]
    tests += [Test(0, count) for count in sweeps.numbers("-n", generated, "128")]
    for pair in pairs or ():
        if pair.count(",") != 1 or len(counts := sweeps.numbers("-pg", [pair], "")) != 2:
            raise PunaError(f"-pg takes two numbers, such as 512,128, not {pair!r}")
        tests.append(Test(counts[0], counts[1]))
    tests += [Test(0, count, sampled=True) for count in sweeps.numbers("-ns", sampled, "0")]
    if not (tests := [test for test in tests if test.length]):
        raise PunaError("there is nothing to time: give -p, -n, -pg or -ns a value above 0")
    return [test._replace(depth=depth) for depth in sweeps.numbers("-d", depths, "0") for test in tests]


def _measure_limits(model: "Model") -> "Limits":
    reading, computing = limits = model.runner.backend.measure_limits()
    terminal.note(f"Measured limits: {reading / 1e9:,.1f} GB/s, {computing / 1e12:,.2f} TFLOP/s")
    return limits


def _gpu_layers(given: Values) -> list[int]:
    words = sweeps.words(given, "auto")
    words = [str(loading.gpu_layers(word)) if word.isalpha() else word for word in words]
    return sweeps.numbers("-ngl", words, "", low=loading.ALL_LAYERS)


def _models(given: Values) -> list[str]:
    """Commas separate models, unless they are part of the name of a file that exists."""
    return [name for text in given or () for name in ([text] if os.path.exists(text) else text.split(","))]
