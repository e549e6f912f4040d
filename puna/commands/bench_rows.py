"""One test's result, in llama-bench's fields."""

import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from math import prod
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from puna import __version__
from puna.commands.loading import AUTO_LAYERS, thread_count
from puna.engine.model import Model
from puna.engine.timing import Test
from puna.engine.work import Work
from puna.kernels.cpu import host
from puna.kernels.limits import Limits
from puna.models.source import ModelSource

Row = dict[str, Any]

DEFAULTS: Row = {
    "n_batch": 2048,
    "n_ubatch": 512,
    "n_threads": -1,
    "cpu_mask": "0x0",
    "cpu_strict": False,
    "poll": 50,
    "type_k": "f16",
    "type_v": "f16",
    "n_gpu_layers": -1,
    "n_cpu_moe": 0,
    "split_mode": "layer",
    "main_gpu": 0,
    "no_kv_offload": False,
    "flash_attn": -1,
    "devices": "auto",
    "tensor_split": "0.00",
    "tensor_buft_overrides": "none",
    "load_mode": "auto",
    "lazy_mode": "auto",
    "embeddings": False,
    "no_op_offload": 0,
    "no_host": False,
    "repack": True,
    "fit_target": 0,
    "fit_min_ctx": 0,
}
"""llama-bench's settings, in its order. Those that puna lacks keep these values, for joining rows."""

_FILE_TYPES = {
    0: "all F32",
    1: "F16",
    32: "BF16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    18: "Q6_K",
    10: "Q2_K - Medium",
    21: "Q2_K - Small",
    11: "Q3_K - Small",
    12: "Q3_K - Medium",
    13: "Q3_K - Large",
    14: "Q4_K - Small",
    15: "Q4_K - Medium",
    16: "Q5_K - Small",
    17: "Q5_K - Medium",
}


def describe_test(model: Model, settings: Mapping[str, Any], test: Test, mark_sampled: bool) -> Row:
    """Fields that llama-bench lacks appear only when asked for, since its SQL table has no room for them."""
    source, backend = model.source, model.runner.backend
    commit, number = _build()
    parameters = sum(prod(tensor.shape) for tensor in source.tensors.values())
    size = f"{parameters / 1e6:.0f}M" if parameters < 1e9 else f"{parameters / 1e9:.0f}B"
    return {
        "build_commit": commit,
        "build_number": number,
        "cpu_info": host.processor_name(),
        "gpu_info": "" if backend.name == "CPU" else backend.description,
        "backends": backend.name,
        "model_filename": str(source.path).encode(errors="backslashreplace").decode(),
        "model_type": f"{model.runner.architecture.name} {size} {_file_type(source)}",
        "model_size": source.weight_bytes,
        "model_n_params": parameters,
        **DEFAULTS,
        **settings,
        **_split(model, settings),
        "n_threads": thread_count(settings["n_threads"]),
        "n_prompt": test.prompt,
        "n_gen": test.generated,
        "n_depth": test.depth,
        **({"sampled": test.sampled} if mark_sampled else {}),
        "test_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }


def _split(model: Model, settings: Mapping[str, Any]) -> Row:
    """What puna chose, if it had to split the model."""
    placement = model.placement
    if settings["n_gpu_layers"] != AUTO_LAYERS or placement is None or placement.whole:
        return {}
    return {"n_gpu_layers": placement.gpu_layers, "n_cpu_moe": placement.cpu_experts}


def speeds(test: Test, samples_ns: Sequence[int]) -> Row:
    rates = [(test.prompt + test.generated) * 1e9 / sample for sample in samples_ns]
    several = len(rates) > 1
    return {
        "avg_ns": int(mean(samples_ns)),
        "stddev_ns": int(stdev(samples_ns)) if several else 0,
        "avg_ts": round(mean(rates), 6),
        "stddev_ts": round(stdev(rates), 6) if several else 0.0,
        "samples_ns": list(samples_ns),
        "samples_ts": [round(rate, 6) for rate in rates],
    }


def shares(row: Row, work: Work, limits: Limits) -> Row:
    """The limit that counts is the one that the test comes closer to."""
    runs_per_second = row["avg_ts"] / (row["n_prompt"] + row["n_gen"])
    reading, computing = work.bytes * runs_per_second, work.flops * runs_per_second
    share = max(reading / limits.bytes_per_second, computing / limits.flops_per_second)
    figures = {"gb_per_s": reading / 1e9, "tflop_per_s": computing / 1e12, "share_of_limit": share}
    return {field: round(figure, 6) for field, figure in figures.items()}


def _file_type(source: ModelSource) -> str:
    """What the file calls itself, or else the type that holds most of it."""
    if "general.file_type" in source.metadata and (
        name := _FILE_TYPES.get(source.integer("general.file_type"))
    ):
        return name
    weights: Counter[str] = Counter()
    for tensor in source.tensors.values():
        weights[tensor.format.name] += prod(tensor.shape)
    return weights.most_common(1)[0][0]


@cache
def _build() -> tuple[str, int]:
    """The commit of this checkout and how many lead up to it. An installed copy has only a version."""
    root = Path(__file__).parents[2]

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", root, *arguments], text=True, stderr=subprocess.DEVNULL)

    try:
        if (root / ".git").exists():
            return git("rev-parse", "HEAD")[:9], int(git("rev-list", "--count", "HEAD"))
    except (OSError, subprocess.CalledProcessError):
        pass
    return __version__, 0
