"""The whole script, on a scratch repository whose bench reports set speeds."""

import csv
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from scripts.comparing.command import main

SCRIPT = Path(__file__).parents[2] / "scripts" / "compare-commits"
BENCH = """
import json, pathlib, sys
from puna.speed import SPEEDS
log = pathlib.Path("../runs.log")
with log.open("a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
noise = [1, 1.01, 0.99, 1.02, 1.005][len(log.read_text().splitlines()) % 5]
for size, speed in SPEEDS.items():
    print(json.dumps({"build_commit": "x", "model_filename": "dir/it's é|$.gguf", "n_batch": 2048,
                      "n_ubatch": size, "n_prompt": 512, "n_gen": 0, "avg_ts": speed * noise,
                      "samples_ts": [speed * noise]}))
"""


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def set_speeds(speeds, commit=True):
    Path("puna/speed.py").write_text(f"SPEEDS = {speeds}")
    if commit:
        git("add", "puna")
        git("commit", "-qm", "Change the speed")


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    (tmp_path / "my repo/puna").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "my repo")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for variable in (
        "GIT_DIR",
        "GIT_INDEX_FILE",
        "GIT_WORK_TREE",
    ):  # a git hook that runs the tests sets them
        monkeypatch.delenv(variable, raising=False)
    git("init", "-q")
    Path("puna/__init__.py").touch()
    Path("puna/__main__.py").write_text(BENCH, "utf-8")


@pytest.fixture
def compare(capfd):
    def run(*arguments):
        code = main(list(arguments))
        out, error = capfd.readouterr()
        rows = [
            [cell.strip() for cell in line[1:-1].split(" | ")] for line in out.splitlines() if "|" in line
        ]
        return code, [dict(zip(rows[0], row, strict=True)) for row in rows[2:]], out + error

    return run


def test_planted_slowdown_is_caught_and_stored(compare, tmp_path):
    set_speeds({16: 100, 32: 200})
    set_speeds({16: 100, 32: 160})
    old, new = git("rev-parse", "--short=9", "HEAD~"), git("rev-parse", "--short=9", "HEAD")
    flags = ["-m", "X", "-hf", "o/m", "-ub", "16,32", "-ngl", "-1"]
    code, rows, _ = compare("HEAD~", "HEAD", *flags[:4], "--fail-on-regression", *flags[4:])
    assert code == 1
    assert [(row["model"], row["n_ubatch"], row["test"], row["change"]) for row in rows] == [
        (r"it's é\|$.gguf", "16", "pp512", ""),
        (r"it's é\|$.gguf", "32", "pp512", "slower"),
    ]
    figures = [float(rows[1][column]) for column in (f"t/s {old}", f"t/s {new}", "speed-up")]
    assert figures == pytest.approx([200, 160, 0.8], rel=0.02)
    assert "n_batch" not in rows[0]
    assert json.loads((tmp_path / "runs.log").read_text().splitlines()[0]) == [
        "bench",
        *flags,
        "-r",
        "3",
        "-o",
        "jsonl",
    ]

    path = tmp_path / "puna/comparisons.sqlite"
    with closing(sqlite3.connect(path)) as database:
        order = [
            commit
            for (commit,) in database.execute("SELECT build_commit FROM llama_bench WHERE n_ubatch = 16")
        ]
    assert order == [old, new, new, old] * 3
    assert compare(f"{path}@{old}", f"{path}@{new}", "--fail-on-regression", "10")[0] == 1
    assert compare(f"{path}@{old}", f"{path}@{new}", "--fail-on-regression", "25")[0] == 0
    assert "choose one" in compare(str(path), str(path))[2]


def test_commit_against_itself_shows_no_change(compare):
    set_speeds({16: 100, 32: 200})
    code, rows, _ = compare("HEAD", "HEAD", "--fail-on-regression")
    assert (code, [row["change"] for row in rows]) == (0, ["", ""])


def test_working_tree_is_timed_and_left_alone():
    set_speeds({16: 100})
    Path("puna/untracked.py").write_text("SPEEDS = {16: 200}")
    Path("puna/speed.py").write_text("from puna.untracked import SPEEDS")

    def state():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = state()
    out = subprocess.check_output([sys.executable, SCRIPT, "HEAD", ".", "--rounds", "3"], text=True)
    assert "-dirty" in out and "faster" in out
    assert state() == before


def test_repository_without_a_commit(compare):
    set_speeds({16: 100}, commit=False)
    code, rows, _ = compare(".", ".", "--rounds", "2")
    assert code == 0 and "t/s uncommitted" in rows[0]


def test_code_from_elsewhere_is_refused(compare):
    Path("puna/__init__.py").write_text("import os; __path__.insert(0, os.path.abspath('puna'))")
    set_speeds({16: 100})
    code, rows, text = compare("HEAD", "HEAD")
    assert (code, rows) == (2, []) and "not from the revision under test" in text


def test_plot(compare, tmp_path):
    pytest.importorskip("matplotlib")
    set_speeds({16: 100, 32: 200})
    assert compare("HEAD", "HEAD", "--rounds", "2", "--plot", str(tmp_path / "chart.svg"))[0] == 0
    assert "é|$.gguf, pp512" in (tmp_path / "chart.svg").read_text("utf-8")


def save(name, speeds, **fields):
    row = {
        "build_commit": "abc",
        "model_filename": "m.gguf",
        "embeddings": False,
        "n_prompt": 0,
        "n_gen": 128,
    }
    rows = [row | fields | {"avg_ts": speed} for speed in speeds]
    plain = [{key: int(value) if value is False else value for key, value in row.items()} for row in rows]
    with open(name, "a", encoding="utf-8-sig", newline="") as file:
        for row, cells in zip(rows, plain, strict=True):
            if name.endswith(".csv"):
                csv.writer(file).writerows([cells, cells.values()])
            elif name.endswith(".sql"):
                file.write(f"CREATE TABLE IF NOT EXISTS llama_bench ({', '.join(cells)});\r\n")
                file.write(f"INSERT INTO llama_bench VALUES {tuple(map(str, cells.values()))};\r\n")
            else:
                file.write(
                    (json.dumps([row], indent=2) if name.endswith(".json") else json.dumps(row)) + "\r\n\r\n"
                )
    return name


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "sql"])
def test_saved_files_of_either_program(compare, suffix):
    theirs = save(f"theirs.{suffix}", [99, 100, 101], model_filename="C:\\models\\m.gguf", n_gpu_layers=99)
    save("ours.jsonl", [5], n_gpu_layers=-1, n_depth=64)
    code, [row], text = compare(theirs, save("ours.jsonl", [199, 201], n_gpu_layers=-1, n_depth=0))
    assert (code, row["model"], row["test"], row["speed-up"], row["change"]) == (
        0,
        "m.gguf",
        "tg128",
        "2.000",
        "faster",
    )
    notes = [line for line in text.splitlines() if line.startswith("Note")]
    assert notes == [
        "Note: n_gpu_layers differs: 99 against -1",
        "Note: left out, as only one side has it: tg128 @ d64",
    ]


def test_more_rows_widen_every_interval(compare):
    changes = []
    for count in range(1, 21):
        files = save("a.jsonl", [99, 100, 101], n_gen=count), save("b.jsonl", [96, 97, 98], n_gen=count)
        if count in (1, 20):
            changes.append(compare(*files)[1][0]["change"])
    assert changes == ["slower", ""]


def test_repetitions_of_one_run_prove_nothing(compare):
    files = save("a.jsonl", [100], samples_ts=[100] * 5), save("b.jsonl", [90], samples_ts=[90] * 5)
    code, [row], _ = compare(*files, "--fail-on-regression")
    assert (code, row["speed-up"], row["95% interval"]) == (2, "0.900", "unknown")


def test_sql_file_cannot_write_files(compare):
    Path("a.sql").write_text("ATTACH 'made.db' AS other; CREATE TABLE other.t (x);")
    assert compare("a.sql", "a.sql")[0] == 2
    assert not Path("made.db").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("HEAD -m X", "two sides first"),
        ("HEAD nowhere", "nowhere is neither a revision"),
        ("HEAD HEAD --rounds 1", "2 or more"),
        ("HEAD HEAD -o md", "-o cannot be used"),
        ("HEAD HEAD --database puna/speed.py", "not a database"),
        ("HEAD good.jsonl", "either two revisions"),
        ("good.jsonl absent.csv", "No such file"),
        ("good.jsonl zero.jsonl", "result 1 is damaged"),
        ("good.jsonl other.jsonl", "has the same test"),
    ],
)
def test_mistakes_get_one_line(compare, arguments, cause):
    set_speeds({16: 100})
    save("good.jsonl", [1])
    save("zero.jsonl", [0])
    save("other.jsonl", [1], n_gen=1)
    code, _, text = compare(*arguments.split())
    assert code == 2 and cause in text and text.count("\n") == 1
