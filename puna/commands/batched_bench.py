"""`puna batched-bench`, with llama-batched-bench's flags and output."""

import json
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Annotated

from puna.commands import loading, sweeps, terminal
from puna.commands.flags import flag
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.engine.timing import BatchedTest

WARMUP_TOKENS = 16
MICRO_BATCH = 512
MAX_SEQUENCES = 4096

_COLUMNS = {
    # field: heading, width, precision
    "pp": ("PP", 5, ".0f"),
    "tg": ("TG", 6, ".0f"),
    "pl": ("B", 4, ".0f"),
    "n_kv": ("N_KV", 6, ".0f"),
    "t_pp": ("T_PP s", 8, ".3f"),
    "speed_pp": ("S_PP t/s", 8, ".2f"),
    "t_tg": ("T_TG s", 8, ".3f"),
    "speed_tg": ("S_TG t/s", 8, ".2f"),
    "t": ("T s", 8, ".3f"),
    "speed": ("S t/s", 8, ".2f"),
}


def batched_bench(
    load: loading.LoadFlags,
    prompts: Annotated[sweeps.Values, flag("-npp N", "Prompt tokens a sequence. Default: 512.")] = None,
    generated: Annotated[sweeps.Values, flag("-ntg N", "Generated tokens a sequence. Default: 128.")] = None,
    sequences: Annotated[sweeps.Values, flag("-npl N", "Sequences. Default: 1,2,4,8.")] = None,
    shared: Annotated[bool, flag("-pps", "The sequences share one prompt.")] = False,
    separate: Annotated[bool, flag("-tgs", "The sequences generate one after another.")] = False,
    context: Annotated[
        int, flag("-c --ctx-size N", "Skip cases with more tokens; 0 is no limit.", min=0)
    ] = 0,
    output: Annotated[str, flag("--output-format md|jsonl", "A table, or a JSON line a case.")] = "md",
) -> None:
    """Time many sequences that generate together.

    -npp, -ntg and -npl take lists (1,2,4) and ranges (1-64*2), and all combinations run.

    Examples:
      puna batched-bench -m model.gguf -npp 128 -ntg 32 -npl 1,2,4,8
    """
    from puna.engine.timing import BatchedTest, time_batched_test
    from puna.kernels.step import PAGE_TOKENS

    if output not in ("md", "jsonl"):
        raise PunaError(f"unknown output format {output!r}; use md or jsonl")
    sizes = product(
        sweeps.numbers("-npp", prompts, "512"),
        sweeps.numbers("-ntg", generated, "128"),
        sweeps.numbers("-npl", sequences, "1,2,4,8", low=1, high=MAX_SEQUENCES),
    )
    tests = _fitting([BatchedTest(*size, shared, separate) for size in sizes], context)
    settings = {
        "n_kv_max": context or max(test.total_tokens for test in tests),
        "n_batch": load.batch,
        "n_ubatch": load.micro_batch or MICRO_BATCH,
        "flash_attn": loading.flash_attention(load.flash),
        "is_pp_shared": int(shared),
        "n_gpu_layers": loading.gpu_layers(load.gpu_layers),
        **dict.fromkeys(("n_threads", "n_threads_batch"), loading.thread_count(load.threads)),
    }
    longest = max(WARMUP_TOKENS, *(test.prompt + test.generated for test in tests))
    room = max(test.total_tokens + 2 * PAGE_TOKENS * test.sequences for test in tests)  # pages are whole
    with replace(load, micro_batch=settings["n_ubatch"]).load(context=longest, cache_tokens=room) as model:
        time_batched_test(model, BatchedTest(WARMUP_TOKENS, 0, 1))
        if output == "md":
            _print_row([f"{heading:>{width}}" for heading, width, _ in _COLUMNS.values()])
            print("|" + "|".join("-" * (width + 2) for _, width, _ in _COLUMNS.values()) + "|")
        for test in tests:
            row = _result(test, *time_batched_test(model, test))
            if output == "md":
                _print_row([f"{row[field]:{width}{spec}}" for field, (_, width, spec) in _COLUMNS.items()])
            else:
                print(json.dumps(settings | row), flush=True)


def _fitting(tests: list["BatchedTest"], context: int) -> list["BatchedTest"]:
    fitting = [test for test in tests if not context or test.total_tokens <= context]
    if not fitting:
        raise PunaError(
            f"no case fits in -c {context}; the smallest has {min(t.total_tokens for t in tests)}"
        )
    if len(fitting) < len(tests):
        terminal.note(
            f"Skipping {len(tests) - len(fitting)} of {len(tests)} cases, which exceed -c {context}"
        )
    return fitting


def _result(test: "BatchedTest", prompt_ns: int, generation_ns: int) -> dict[str, float]:
    row: dict[str, float] = {"pp": test.prompt, "tg": test.generated, "pl": test.sequences}
    row["n_kv"] = test.total_tokens
    for suffix, tokens, nanoseconds in (
        ("_pp", test.prompt_tokens, prompt_ns),
        ("_tg", test.sequences * test.generated, generation_ns),
        ("", test.total_tokens, prompt_ns + generation_ns),
    ):
        row[f"t{suffix}"] = nanoseconds / 1e9
        row[f"speed{suffix}"] = round(tokens * 1e9 / nanoseconds, 6) if tokens else 0.0
    return row


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
