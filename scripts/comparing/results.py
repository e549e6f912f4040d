"""Rows of benchmark results: read from what puna bench or llama-bench saved, and kept in SQLite."""

import csv
import io
import json
import math
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from . import ComparisonError

Row = dict[str, Any]

SUFFIXES = (".json", ".jsonl", ".csv", ".sql", ".sqlite")


def saved_file(name: str) -> tuple[Path, str] | None:
    """If the name is FILE or FILE@COMMIT, those parts."""
    for file, commit in (name, ""), name.rpartition("@")[::2]:
        if file.lower().endswith(SUFFIXES):
            return Path(file), commit
    return None


def read_results(path: Path, commit: str) -> list[Row]:
    """The rows of one build. A commit may be abbreviated, and may be empty if the file holds only one."""
    try:
        rows = _checked(_read(path), str(path))
    except (sqlite3.Error, csv.Error, UnicodeDecodeError) as error:
        raise ComparisonError(f"{path}: {error}") from error
    builds = sorted({str(row["build_commit"]) for row in rows})
    chosen = [commit] if commit in builds else [build for build in builds if build.startswith(commit)]
    if len(chosen) != 1:
        raise ComparisonError(f"{path} holds the builds {', '.join(builds)}; choose one as {path}@COMMIT")
    return [row for row in rows if str(row["build_commit"]) == chosen[0]]


def parse_json(text: str, origin: str) -> list[Row]:
    """Objects or arrays of them, one after another: json or jsonl, from any number of runs."""
    rows, decoder = [], json.JSONDecoder()
    try:
        while text := text.lstrip():
            value, end = decoder.raw_decode(text)
            rows += value if isinstance(value, list) else [value]
            text = text[end:]
    except ValueError as error:
        raise ComparisonError(f"{origin}: not JSON from {text[:40]!r} on") from error
    return _checked(rows, origin)


def store(path: Path, rows: Sequence[Row]) -> None:
    """Add to llama-bench's table, which gains a column for each field that it lacks."""
    try:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS llama_bench (build_commit TEXT)")
            for row in rows:
                columns = {column[1] for column in database.execute("PRAGMA table_info(llama_bench)")}
                quoted = {field: '"' + field.replace('"', '""') + '"' for field in row}
                for field in row:
                    if field not in columns:
                        database.execute(f"ALTER TABLE llama_bench ADD COLUMN {quoted[field]}")
                names, marks = ", ".join(quoted.values()), ", ".join("?" * len(row))
                values = [json.dumps(value) if isinstance(value, list) else value for value in row.values()]
                database.execute(f"INSERT INTO llama_bench ({names}) VALUES ({marks})", values)
    except sqlite3.Error as error:
        raise ComparisonError(f"{path}: {error}") from error


def _read(path: Path) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix == ".sqlite":
        return _select(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True))
    text = path.read_text("utf-8-sig")
    if suffix == ".csv":  # each run that was appended repeats the header
        return [row for row in csv.DictReader(io.StringIO(text)) if row.get("avg_ts") != "avg_ts"]
    if suffix == ".sql":
        database = sqlite3.connect(":memory:")
        database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # so that the script can reach no file
        database.executescript(text)
        return _select(database)
    return parse_json(text, str(path))


def _select(database: sqlite3.Connection) -> list[Row]:
    with closing(database):
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute("SELECT * FROM llama_bench")]


def _checked(rows: list[Row], origin: str) -> list[Row]:
    if not rows:
        raise ComparisonError(f"{origin}: holds no results")
    for number, row in enumerate(rows, 1):
        for field in ("build_commit", "model_filename", "n_prompt", "n_gen", "avg_ts"):
            if not isinstance(row, dict) or row.get(field) in (None, ""):
                raise ComparisonError(f"{origin}: result {number} has no {field}")
        try:
            speed = float(row["avg_ts"])
        except (TypeError, ValueError):
            speed = math.nan
        if not 0 < speed < math.inf or None in row:
            raise ComparisonError(f"{origin}: result {number} is damaged: its avg_ts is {row['avg_ts']!r}")
    return rows
