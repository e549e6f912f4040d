"""llama-bench's output formats. Each row is written as soon as it is known."""

import csv
import json
import textwrap
from collections.abc import Callable, Iterable, Set
from typing import Any, TextIO

from puna.commands.bench_rows import DEFAULTS, Row
from puna.errors import PunaError, one_line


class Table:
    """On its own, it writes nothing."""

    def __init__(self, stream: TextIO, varied: Set[str]) -> None:
        """`varied` are the settings that are swept, or not at their defaults."""
        self._stream = stream
        self._varied = varied
        self._last: Row | None = None

    def add(self, row: Row) -> None:
        self._write(row, first=self._last is None)
        self._last = row
        self._stream.flush()

    def close(self) -> None:
        if self._last is not None:
            self._stream.write(self._footer(self._last))
            self._stream.flush()

    def _write(self, row: Row, first: bool) -> None:
        pass

    def _footer(self, last: Row) -> str:
        return ""


class JsonLines(Table):
    def _write(self, row: Row, first: bool) -> None:
        print(json.dumps(row), file=self._stream)


class Json(Table):
    def _write(self, row: Row, first: bool) -> None:
        self._stream.write(("[\n" if first else ",\n") + textwrap.indent(json.dumps(row, indent=2), "  "))

    def _footer(self, last: Row) -> str:
        return "\n]\n"


class Csv(Table):
    def _write(self, row: Row, first: bool) -> None:
        row = _scalars(row)
        if first:
            print(",".join(row), file=self._stream)
        # A spreadsheet would run a file name that starts like a formula. This names the same file.
        if row["model_filename"].startswith(("=", "+", "-", "@")):
            row["model_filename"] = "./" + row["model_filename"]
        csv.writer(self._stream, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(row.values())


class Sql(Table):
    def _write(self, row: Row, first: bool) -> None:
        row = _scalars(row)
        if first:
            types = {str: "TEXT", int: "INTEGER", float: "REAL"}
            columns = ",\n".join(f"  {field} {types[type(value)]}" for field, value in row.items())
            print(f"CREATE TABLE IF NOT EXISTS llama_bench (\n{columns}\n);\n", file=self._stream)
        values = ", ".join("'" + str(value).replace("'", "''") + "'" for value in row.values())
        print(f"INSERT INTO llama_bench ({', '.join(row)}) VALUES ({values});", file=self._stream)


def label(row: Row) -> str:
    parts = [("pp", row["n_prompt"]), ("sg" if row.get("sampled") else "tg", row["n_gen"])]
    depth = f" @ d{row['n_depth']}" if row["n_depth"] else ""
    return "+".join(f"{name}{count}" for name, count in parts if count) + depth


def _in_units(value: int, small: tuple[float, str], large: tuple[float, str]) -> str:
    size, unit = small if value < large[0] else large
    return f"{value / size:.2f} {unit}"


_COLUMNS: dict[str, tuple[str, str, Callable[[Any], str]]] = {
    # field: heading, alignment and width, cell
    "model_type": ("model", "<30", str),
    "model_size": ("size", ">10", lambda size: _in_units(size, (2**20, "MiB"), (2**30, "GiB"))),
    "model_n_params": ("params", ">10", lambda count: _in_units(count, (1e6, "M"), (1e9, "B"))),
    "backends": ("backend", "<10", str),
    "n_gpu_layers": ("ngl", ">3", str),
    "n_cpu_moe": ("n_cpu_moe", ">9", str),
    "n_threads": ("threads", ">7", str),
    "n_batch": ("n_batch", ">7", str),
    "n_ubatch": ("n_ubatch", ">8", str),
    "type_k": ("type_k", ">6", str),
    "type_v": ("type_v", ">6", str),
    "flash_attn": ("fa", ">3", str),
    "devices": ("dev", "<12", str),
    "test": ("test", ">15", str),
    "speed": ("t/s", ">20", str),
    "gb_per_s": ("GB/s", ">8", "{:.1f}".format),
    "tflop_per_s": ("TFLOP/s", ">8", "{:.2f}".format),
    "share_of_limit": ("of limit", ">8", "{:.0%}".format),
}
_SETTINGS = _COLUMNS.keys() & DEFAULTS.keys()


class Markdown(Table):
    def _write(self, row: Row, first: bool) -> None:
        row = row | {"test": label(row), "speed": f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}"}
        if first:
            hidden = _SETTINGS - self._varied - {"n_threads" if row["backends"] == "CPU" else "n_gpu_layers"}
            hidden -= {"n_cpu_moe"} if row["n_cpu_moe"] else set()
            self._columns = {f: column for f, column in _COLUMNS.items() if f in row and f not in hidden}
            self._line(format(heading, spec) for heading, spec, _ in self._columns.values())
            specs = [spec for _, spec, _ in self._columns.values()]
            self._line(format(":" if spec[0] == ">" else "", f"-{spec}") for spec in specs)
        self._line(format(one_line(cell(row[f])), spec) for f, (_, spec, cell) in self._columns.items())

    def _line(self, cells: Iterable[str]) -> None:
        print(f"| {' | '.join(cells)} |", file=self._stream)

    def _footer(self, last: Row) -> str:
        return f"\nbuild: {last['build_commit']} ({last['build_number']})\n"


_TABLES = {"md": Markdown, "csv": Csv, "json": Json, "jsonl": JsonLines, "sql": Sql, "none": Table}


def table(name: str, stream: TextIO, varied: Set[str]) -> Table:
    if name not in _TABLES:
        raise PunaError(f"unknown output format {name!r}; use one of {', '.join(_TABLES)}")
    return _TABLES[name](stream, varied)


def _scalars(row: Row) -> Row:
    return {f: int(v) if isinstance(v, bool) else v for f, v in row.items() if not isinstance(v, list)}
