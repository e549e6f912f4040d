"""Times two revisions of puna against each other, or compares two files of results.

A and B are git revisions, or . for the working tree. Or both are files that puna bench or llama-bench wrote
(.json, .jsonl, .csv, .sql or .sqlite), as FILE or FILE@COMMIT. Other flags go to puna bench.
Exits with 1 for a regression under --fail-on-regression, and with 2 for an error.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from . import ComparisonError, report
from .matching import compare
from .results import Row, read_results, saved_file, store
from .revisions import copy_revision

REGRESSION, FAILURE, INTERRUPTED = 1, 2, 130


def main(argv: list[str]) -> int:
    try:
        return _run(*_parse(argv))
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ComparisonError, OSError) as error:
        print(f"compare-commits: {report.printable(str(error))}", file=sys.stderr)
        return FAILURE


def _parse(argv: list[str]) -> tuple[list[str], argparse.Namespace, list[str]]:
    # argparse's own -h would claim bench's -hf.
    parser = argparse.ArgumentParser(
        "compare-commits", "%(prog)s A B [options] [bench flags]", __doc__, add_help=False, allow_abbrev=False
    )
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    add = parser.add_argument
    add("--rounds", type=int, default=6, metavar="N", help="runs of each side (default: %(default)s)")
    add("--database", type=Path, default=state / "puna" / "comparisons.sqlite", metavar="FILE",
        help="where every run is stored (default: %(default)s)")  # fmt: skip
    add("--plot", type=Path, nargs="?", const=Path("speedup.png"), metavar="FILE",
        help="draw speed-up by micro-batch size (default: %(const)s)")  # fmt: skip
    add("--fail-on-regression", type=float, nargs="?", const=0, metavar="PERCENT",
        help="fail if a whole interval shows a loss of more than this (default: 0)")  # fmt: skip
    if not argv or {"-h", "--help"} & set(argv):
        parser.print_help()
        parser.exit(0 if argv else FAILURE)
    names, (options, flags) = argv[:2], parser.parse_known_args(argv[2:])

    if len(names) < 2 or any(name.startswith("-") for name in names):
        raise ComparisonError("name the two sides first: compare-commits A B [options] [bench flags]")
    if options.rounds < 2:
        raise ComparisonError("--rounds should be 2 or more, since noise shows only between runs")
    if not 0 <= (options.fail_on_regression or 0) < 100:
        raise ComparisonError("--fail-on-regression takes a percentage from 0 up to 100")
    if {"-o", "--output"} & set(flags):
        raise ComparisonError("bench's -o cannot be used here; every result is stored in --database")
    if options.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise ComparisonError("--plot needs matplotlib; install puna's plot extra")
        if options.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
            raise ComparisonError(
                f"--plot takes a .png, .svg or .pdf in an existing folder, not {options.plot}"
            )
    return names, options, flags


def _run(names: list[str], options: argparse.Namespace, flags: list[str]) -> int:
    files = [file for name in names if (file := saved_file(name))]
    if not files:
        before, after = _measure(names, flags, options.rounds, options.database)
        labels = [before[0]["build_commit"], after[0]["build_commit"]]
    elif len(files) == 1 or flags:
        raise ComparisonError("give either two revisions and bench flags, or just two files of results")
    else:
        before, after = (read_results(*file) for file in files)
        labels = [commit or path.name for path, commit in files]
    comparison = compare(before, after, paired=not files)
    print(report.table(comparison, *labels), flush=True)

    if options.plot:
        if not all(line.case.get("n_ubatch", "").isdecimal() for line in comparison.lines):
            raise ComparisonError("--plot needs several micro-batch sizes, such as -ub 16-2048*2")
        report.plot(comparison.lines, labels[0], labels[1], options.plot)
    if options.fail_on_regression is None:
        return 0
    highs = [line.speedup.interval[1] for line in comparison.lines if line.speedup.interval]
    if len(highs) < len(comparison.lines):
        raise ComparisonError("--fail-on-regression needs an interval in every row")
    return REGRESSION if min(highs) < 1 - options.fail_on_regression / 100 else 0


def _measure(names: list[str], flags: list[str], rounds: int, database: Path) -> tuple[list[Row], list[Row]]:
    if not any(flag.partition("=")[0] in ("-r", "--repetitions") for flag in flags):
        flags = [*flags, "-r", "3"]  # time is better spent on rounds
    started = datetime.now(UTC).isoformat(timespec="milliseconds")
    results: tuple[list[Row], list[Row]] = [], []
    with tempfile.TemporaryDirectory(prefix="compare-commits-") as scratch:
        sides = [copy_revision(name, Path(scratch, side)) for side, name in zip("AB", names, strict=True)]
        database.parent.mkdir(parents=True, exist_ok=True)
        store(database, [])  # a database that cannot be written should cost no timing
        for number in range(1, rounds + 1):
            for side in (0, 1) if number % 2 else (1, 0):  # neither always follows the other
                print(f"Round {number} of {rounds}: {'AB'[side]}, {sides[side].label}", file=sys.stderr)
                run = {"run_id": f"{started} {'AB'[side]}{number}"}
                rows = [row | run for row in sides[side].bench(flags)]
                store(database, rows)
                results[side].extend(rows)
    print(f"Results are in {database}", file=sys.stderr)
    return results
