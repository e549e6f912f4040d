"""The facts that `puna inspect` finds, as JSON values and as text. No weight is read."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from puna.engine.cache import cache_bytes
from puna.errors import PunaError, one_line
from puna.kernels.formats.cache import CacheType
from puna.models.architectures import describe
from puna.models.source import ModelSource
from puna.models.strings import Strings
from puna.models.tokenizer import Tokenizer

Facts = dict[str, Any]

LONG_LIST, SAMPLE, LONG_TEXT = 256, 3, 50


def facts_of(
    source: ModelSource,
    problem: str | None,
    context: int | None,
    keys: CacheType,
    values: CacheType,
    whole: bool,
) -> Facts:
    """`problem` is why puna cannot run the model, if that is known already."""
    tensors: list[Facts] = [
        {"name": name, "type": tensor.format.name, "shape": list(tensor.shape), "bytes": tensor.nbytes}
        for name, tensor in source.tensors.items()
    ]
    weights, cache = source.weight_bytes, None
    try:
        if problem is None:
            architecture = describe(source, context).with_cache_types(keys, values)
            context = context or architecture.context
            cache = cache_bytes(architecture.caches, context)
            Tokenizer(source)
    except PunaError as error:
        problem = str(error).removeprefix(f"{source.path}: ")
    return {
        "path": str(source.path),
        "architecture": _plain(
            source.metadata.get("general.architecture", source.metadata.get("model_type"))
        ),
        "problem": problem,
        "parameters": sum(math.prod(tensor["shape"]) for tensor in tensors),
        "memory": {
            "context": context,
            "key_type": keys.name,
            "value_type": values.name,
            "weight_bytes": weights,
            "cache_bytes": cache,
            "total_bytes": None if cache is None else weights + cache,
        },
        "metadata": {key: _plain(value, whole) for key, value in source.metadata.items()},
        "tensors": tensors,
    }


def _plain(value: Any, whole: bool = False) -> Any:
    if isinstance(value, list | Strings | np.ndarray):
        if len(value) > LONG_LIST and not whole:
            return {"length": len(value), "first": _plain(value[:SAMPLE])}
        return [_plain(item, whole) for item in value]
    if isinstance(value, float | np.floating):
        return float(str(value)) if np.isfinite(value) else str(value)  # 1e-05, and not 9.999999747e-06
    return value.item() if isinstance(value, np.generic) else value


def as_text(facts: Facts, whole: bool) -> str:
    """The summary comes last, where it stays in sight."""
    sections = {
        "Metadata": _table([(key, _shown(value, whole)) for key, value in facts["metadata"].items()]),
        "Tensors": _table(_tensor_rows(facts["tensors"], whole), numbers=True),
        "Summary": _table(_summary(facts)),
    }
    return "\n".join(f"{title}\n{table}" for title, table in sections.items())


def _shown(value: Any, whole: bool) -> str:
    if isinstance(value, dict) and value.keys() == {"length", "first"}:
        return (
            f"{_shown(value['first'], True)[:LONG_TEXT].removesuffix(']')}, ...] ({value['length']:,} items)"
        )
    text = json.dumps(value, ensure_ascii=False)
    if whole or len(text) <= LONG_TEXT or not isinstance(value, str | list | dict):
        return text
    return f"{text[:LONG_TEXT]}... ({len(value):,} {'characters' if isinstance(value, str) else 'items'})"


def _tensor_rows(tensors: list[Facts], whole: bool) -> list[tuple[str, ...]]:
    """Tensors that differ only in their layer, or their expert, share a row."""
    groups = defaultdict(list)
    for tensor in tensors:
        name = tensor["name"] if whole else re.sub(r"(?<=\.)\d+(?=\.)", "*", tensor["name"])
        groups[name, " x ".join(map(str, tensor["shape"]))].append(tensor)
    rows: list[tuple[str, ...]] = []
    for (name, shape), group in groups.items():
        types = Counter(tensor["type"] for tensor in group).most_common()
        kinds = ", ".join(f"{count} {kind}" if len(group) > 1 else kind for kind, count in types)
        size = _size(sum(tensor["bytes"] for tensor in group))
        rows.append((name if len(group) > 1 else group[0]["name"], shape, kinds, size))
    return rows


def _summary(facts: Facts) -> list[tuple[str, ...]]:
    memory, shares = facts["memory"], Counter[str]()
    weights = memory["weight_bytes"]
    for tensor in facts["tensors"]:
        shares[tensor["type"]] += tensor["bytes"] / max(weights, 1)
    types = ", ".join(f"{share:.0%} {kind}" for kind, share in shares.most_common() if share >= 0.005)
    bits = f", {8 * weights / facts['parameters']:.2f} bits each" if facts["parameters"] else ""
    rows: list[tuple[str, ...]] = [
        ("Model", facts["path"]),
        ("Architecture", str(facts["architecture"])),
        ("Runs in puna", f"no: {facts['problem']}" if facts["problem"] else "yes"),
        ("Parameters", f"{facts['parameters']:,}{bits}"),
        ("Weights", _size(weights) + (types and f": {types}")),
    ]
    if memory["cache_bytes"] is not None:
        kinds = f"{memory['key_type']} keys and {memory['value_type']} values"
        rows.append(
            ("Cache", f"{_size(memory['cache_bytes'])} for {memory['context']:,} tokens (-c), {kinds}")
        )
        rows.append(("Total", f"{_size(memory['total_bytes'])}, plus working buffers"))
    return rows


def _size(count: int) -> str:
    for unit, shift in ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if count >> shift:
            return f"{count / (1 << shift):,.2f} {unit}"
    return f"{count} B"


def _table(rows: Sequence[tuple[str, ...]], numbers: bool = False) -> str:
    """With `numbers`, the last column is aligned to the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    return "".join(
        "  ".join(["", *map(str.ljust, first, widths), last.rjust(widths[-1] * numbers)]) + "\n"
        for *first, last in cells
    )
