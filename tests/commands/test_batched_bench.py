import json

import pytest

from puna.models.checkpoints.reader import read_checkpoint
from puna.models.conversion.to_gguf import convert
from tests.models.checkpoints import write_case

KEYS = """n_kv_max n_batch n_ubatch flash_attn is_pp_shared n_gpu_layers n_threads n_threads_batch pp tg pl
n_kv t_pp speed_pp t_tg speed_tg t speed"""


@pytest.mark.parametrize(("flags", "prompt_tokens"), [([], 30), (["-pps"], 10)])
def test_rates(puna, tiny, flags, prompt_tokens):
    sizes = ("-npp", 10, "-ntg", 4, "-npl", 3)
    row = json.loads(puna("batched-bench", "-m", tiny, *sizes, "--output-format", "jsonl", *flags).out)
    assert list(row) == KEYS.split()
    assert (row["n_kv"], row["t"]) == (prompt_tokens + 12, pytest.approx(row["t_pp"] + row["t_tg"]))
    counts = [row[f"speed{part}"] * row[f"t{part}"] for part in ("_pp", "_tg", "")]
    assert counts == pytest.approx([prompt_tokens, 12, prompt_tokens + 12])


def test_cases_beyond_the_context_are_skipped_aloud(puna, tiny):
    _, out, err = puna("batched-bench", "-m", tiny, "-npp", "0,6", "-ntg", 2, "-npl", "1-4*2", "-c", 16)
    headings, _, *body = ([cell.strip() for cell in line.split("|")[1:5]] for line in out.splitlines())
    assert headings == ["PP", "TG", "B", "N_KV"]
    assert [row[3] for row in body] == ["2", "4", "8", "8", "16"]
    assert "Skipping 1 of 6 cases" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-c", 5], "no case fits"),
        (["-npl", 0], "at least 1"),
        (["-npl", 10**6], "at most"),
        (["--output-format", "csv"], "md or jsonl"),
    ],
)
def test_refusals(refusal, tiny, flags, message):
    assert message in refusal("batched-bench", "-m", tiny, *flags)


def test_learned_positions_limit_each_sequence_and_not_their_sum(puna, refusal, tmp_path):
    convert(read_checkpoint(write_case(tmp_path, "gpt2"), "gpt2"), path := tmp_path / "gpt2.gguf", None)
    command = "batched-bench", "-m", path, "-t", 1, "-npl", 2, "-npp", 510, "-ntg"
    assert "1024 |" in puna(*command, 2).out
    assert "knows 512 positions" in refusal(*command, 3)
