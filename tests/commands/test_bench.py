import csv
import io
import json
import re
import shutil
import sqlite3
from statistics import mean, stdev

import pytest

from puna.errors import OutOfMemoryError
from puna.kernels.limits import Limits

FIELDS = """build_commit build_number cpu_info gpu_info backends model_filename model_type model_size
model_n_params n_batch n_ubatch n_threads cpu_mask cpu_strict poll type_k type_v n_gpu_layers n_cpu_moe
split_mode main_gpu no_kv_offload flash_attn devices tensor_split tensor_buft_overrides load_mode lazy_mode
embeddings no_op_offload no_host repack fit_target fit_min_ctx n_prompt n_gen n_depth test_time avg_ns
stddev_ns avg_ts stddev_ts"""
QUICK = ("-p", 4, "-n", 2, "-r", 1)


def rows(outcome):
    assert outcome.code == 0
    return [json.loads(line) for line in outcome.out.splitlines()]


def test_a_row_has_llama_benchs_fields_and_arithmetic(puna, tiny):
    [row] = rows(puna("bench", "-m", tiny, "-p", 0, "-n", 0, "-pg", "5,3", "-r", 3, "-t", 1, "-o", "jsonl"))
    assert list(row) == [*FIELDS.split(), "samples_ns", "samples_ts"]
    rates = [8e9 / sample for sample in row["samples_ns"]]
    assert (row["avg_ts"], row["stddev_ts"], len(rates)) == pytest.approx(
        (mean(rates), stdev(rates), 3), 1e-3
    )
    assert (row["model_type"], row["model_n_params"], row["n_threads"]) == ("llama 1M F16", 1444608, 1)
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", row["test_time"])


def test_every_combination_runs(puna, tiny):
    models = ("-m", f"{tiny},random:llama-tiny:Q4_0", "-m", "random:llama-tiny:Q4_K_M")
    found = rows(puna("bench", *models, *QUICK, "-ub", "2-4*2", "-d", "0,70", "-t", "1,2", "-o", "jsonl"))
    keys = ("model_type", "n_threads", "n_ubatch", "n_depth", "n_prompt")
    assert len({tuple(row[key] for key in keys) for row in found}) == len(found) == 3 * 2**4
    assert found[-1]["model_type"] == "llama 1M Q4_K - Medium"


def test_placements_are_swept_and_weights_quantized_at_load(puna, tiny):
    sweep = ("-ngl", "0,all", "-ncmoe", "0,2", "-dev", "none", "--quantize", "Q8_0", "-t", 1)
    found = rows(puna("bench", "-m", tiny, "-p", 0, "-n", 1, "-r", 1, *sweep, "-o", "jsonl"))
    assert [(row["n_gpu_layers"], row["n_cpu_moe"]) for row in found] == [(0, 0), (0, 2), (-2, 0), (-2, 2)]
    assert found[0]["model_type"] == "llama 1M Q8_0"


def test_a_list_of_models_may_be_longer_than_a_file_name(puna):
    models = ",".join(["random:llama-tiny:Q4_0"] * 12)
    assert len(rows(puna("bench", "-m", models, "-p", 0, "-n", 1, "-r", 1, "-o", "jsonl"))) == 12


def test_the_table_shows_what_varies(puna, tiny):
    out = puna("bench", "-m", tiny, *QUICK, "-pg", "2,2", "-ns", 3, "-d", 5, "-ub", 8, "-fa", 1).out
    headings, rule, *body = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines()[:-2]
    )
    assert headings == ["model", "size", "params", "backend", "threads", "n_ubatch", "fa", "test", "t/s"]
    assert [cell[-1] for cell in rule] == list("-::-:::::")
    assert [row[7] for row in body] == ["pp4 @ d5", "tg2 @ d5", "pp2+tg2 @ d5", "sg3 @ d5"]
    assert body[0][1:4] == ["2.76 MiB", "1.44 M", "CPU"]
    assert re.search(r"\d\.\d\d ± 0\.00 \|\n\nbuild: \S+ \(\d+\)\n$", out)


def read_sql(script):
    database = sqlite3.connect(":memory:")
    database.executescript(script)
    database.row_factory = sqlite3.Row
    found = [dict(row) for row in database.execute("SELECT * FROM llama_bench")]
    database.close()
    return found


READERS = {"json": json.loads, "csv": lambda text: list(csv.DictReader(io.StringIO(text))), "sql": read_sql}


@pytest.mark.parametrize("format", READERS)
def test_a_file_name_stays_text(puna, tiny, tmp_path, format):
    path = shutil.copy(tiny, tmp_path / "it's \"é\", x');--.gguf")
    outcome = puna("bench", "-m", path, *QUICK, "-o", format, "-oe", "md")
    found = READERS[format](outcome.out)
    assert [(row["model_filename"], int(row["n_prompt"])) for row in found] == [
        (str(path), 4),
        (str(path), 0),
    ]
    assert list(found[0])[:42] == FIELDS.split()
    assert str(found[0]["repack"]) == ("True" if format == "json" else "1")
    assert " tg2 |" in outcome.err


def test_a_file_name_is_no_formula(puna, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = puna("bench", "-m", shutil.copy(tiny, "=1+1.gguf"), *QUICK, "-o", "csv").out
    assert READERS["csv"](out)[0]["model_filename"] == "./=1+1.gguf"


def test_rows_that_finished_survive_a_failure(puna, tiny, monkeypatch):
    def time_test(model, test, *_):
        if test.generated:
            raise OutOfMemoryError("no room")
        return [1000]

    monkeypatch.setattr("puna.engine.timing.time_test", time_test)
    code, out, _ = puna("bench", "-m", tiny, *QUICK, "-o", "json")
    assert (code, [row["avg_ts"] for row in json.loads(out)]) == (1, [4e6])


def test_the_share_is_of_the_nearer_limit(puna, tiny, monkeypatch):
    monkeypatch.setattr("puna.kernels.cpu.backend.CpuBackend.measure_limits", lambda _: Limits(1e10, 1e11))
    prompt, single = rows(puna("bench", "-m", tiny, "-p", 64, "-n", 2, "-r", 1, "--limits", "-o", "jsonl"))
    assert prompt["share_of_limit"] == pytest.approx(prompt["tflop_per_s"] / 0.1, abs=1e-4)
    assert single["share_of_limit"] == pytest.approx(single["gb_per_s"] / 10, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-ngl", "99,most"], "-ngl takes"),
        (["-ctv", "f16,q5_1"], "cache type 'q5_1' is not supported"),
        (["-fa", "0,1"], "-fa 0 is not supported"),
        (["-dev", "none,CUDA0/CUDA1"], "unknown device"),
        (["-m", "missing.gguf"], "missing.gguf"),
        (["-p", 0, "-n", 0], "nothing to time"),
        (["-pg", 5], "-pg takes two numbers"),
        (["-ub", 0], "-ub should be at least 1"),
        (["-o", "xml"], "unknown output format 'xml'"),
    ],
)
def test_refusals_come_before_any_timing(refusal, tiny, flags, message):
    assert message in refusal("bench", "-m", tiny, *flags)
