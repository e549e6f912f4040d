"""Pairs the two sides' rows by model, settings and test."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PureWindowsPath
from statistics import fmean, geometric_mean
from typing import NamedTuple

from . import ComparisonError
from .intervals import Speedup, speedup
from .results import Row

RISK = 0.05
"""That any interval of a table misses. It is shared among the rows (Bonferroni)."""

# Every other field is a setting, so that one added to bench later can never merge unlike rows.
_NOT_SETTINGS = re.compile(
    r"(build|model|avg|stddev|samples|run)_.*|.*_per_s|share_of_limit|test_time|n_prompt|n_gen|n_depth|sampled"
)

Case = dict[str, str]
"""The model, each setting and the test, by column heading."""


class Line(NamedTuple):
    case: Case
    before: float
    after: float
    speedup: Speedup


class Comparison(NamedTuple):
    lines: list[Line]
    notes: list[str]


def compare(before: Sequence[Row], after: Sequence[Row], paired: bool) -> Comparison:
    """A setting that varies within a side must match. One that differs only between the sides is noted."""
    sides = _cases(before), _cases(after)
    fields = list(
        dict.fromkeys(field for side in sides for case in side for field in case if field != "test")
    )
    keys, notes = [], []
    for field in fields:
        old, new = ({case.get(field, "") for case in side} for side in sides)
        if len(old) > 1 or len(new) > 1:
            keys.append(field)
        elif old != new and "" not in old | new:
            notes.append(f"{field} differs: {min(old)} against {min(new)}")
    keys.append("test")
    old_runs, new_runs = _runs(before, sides[0], keys), _runs(after, sides[1], keys)
    if not (shared := [key for key in old_runs if key in new_runs]):
        raise ComparisonError(f"no result of one side has the same {', '.join(keys)} as one of the other")
    notes += [f"left out, as only one side has it: {' '.join(k)}" for k in sorted({*old_runs} ^ {*new_runs})]
    lines = [
        Line(
            {"model": sides[0][0]["model"]} | dict(zip(keys, key, strict=True)),
            geometric_mean(old_runs[key]),
            geometric_mean(new_runs[key]),
            speedup(old_runs[key], new_runs[key], paired, RISK / len(shared)),
        )
        for key in shared
    ]
    return Comparison(lines, notes)


def _cases(rows: Sequence[Row]) -> list[Case]:
    """Models go by their files' names, and by their paths only where two names are the same."""
    names = {path: PureWindowsPath(path).name for path in (str(row["model_filename"]) for row in rows)}
    if len(set(names.values())) < len(names):
        names = {path: path for path in names}
    return [
        {"model": names[str(row["model_filename"])]}
        | {field: _text(value) for field, value in row.items() if not _NOT_SETTINGS.fullmatch(field)}
        | {"test": _test(row)}
        for row in rows
    ]


def _text(value: object) -> str:
    """The same for every file format."""
    return "" if value is None else str(int(value) if isinstance(value, bool) else value)


def _test(row: Row) -> str:
    prompt, generated, depth, sampled = (
        _text(row.get(field)).lstrip("0") for field in ("n_prompt", "n_gen", "n_depth", "sampled")
    )
    parts = [prompt and f"pp{prompt}", generated and f"{'sg' if sampled else 'tg'}{generated}"]
    return "+".join(filter(None, parts)) + (depth and f" @ d{depth}")


def _runs(rows: Sequence[Row], cases: list[Case], keys: list[str]) -> dict[tuple[str, ...], list[float]]:
    """One speed for each run of each case. A row that does not name its run counts as a run of its own."""
    speeds: dict[tuple[str, ...], dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    for index, (row, case) in enumerate(zip(rows, cases, strict=True)):
        speeds[tuple(case.get(key, "") for key in keys)][row.get("run_id") or index].append(
            float(row["avg_ts"])
        )
    return {key: [fmean(run) for run in runs.values()] for key, runs in speeds.items()}
