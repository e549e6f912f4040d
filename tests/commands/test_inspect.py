import json
import re

import numpy as np

from tests.models.files import checkpoint_tensors, random_values, write_checkpoint, write_gguf


def facts(puna, *words):
    code, out, err = puna("inspect", *words, "--json")
    assert (code, err) == (0, "")
    return json.loads(out, parse_constant=lambda word: {}[word])


def test_memory_follows_the_context_and_the_cache_types(puna, tiny):
    found = facts(puna, tiny)
    matrices = 2 * 515 * 256 + 2 * 256 * (2 * 256 + 2 * 128 + 3 * 512)
    assert (found["problem"], found["parameters"]) == (None, matrices + 5 * 256)
    weights, elements = 2 * matrices + 4 * 5 * 256, 2 * 128  # of a token's keys, in two layers
    assert found["memory"]["total_bytes"] == weights + 1024 * elements * 4
    smaller = facts(puna, "-m", tiny, "-c", 256, "-ctk", "q8_0")["memory"]
    assert smaller["cache_bytes"] == 256 * elements * (34 / 32 + 2)


def test_long_lists_and_layers_are_folded_unless_all_is_asked_for(puna, tiny):
    assert facts(puna, tiny)["metadata"]["tokenizer.ggml.tokens"]["length"] == 515
    assert len(facts(puna, tiny, "--all")["metadata"]["tokenizer.ggml.tokens"]) == 515
    assert re.search(r"blk\.\*\.ffn_up\.weight +512 x 256 +2 F16 +512\.00 KiB\n", puna("inspect", tiny).out)
    assert "blk.1.ffn_up.weight" in puna("inspect", tiny, "--all").out


def test_a_model_that_cannot_run_is_still_shown_and_its_text_stays_text(puna, tmp_path):
    metadata = {"general.name": "a\x1b[2J\x9b\nb", "odd": float("nan"), "small": 1e-5, "sizes": np.arange(3)}
    path = write_gguf(tmp_path / "m.gguf", metadata, {"w": (random_values(2, 32), "Q8_0")})
    found = facts(puna, path)
    assert [found["metadata"][key] for key in metadata] == ["a\x1b[2J\x9b\nb", "nan", 1e-5, [0, 1, 2]]
    assert found["tensors"] == [{"name": "w", "type": "Q8_0", "shape": [2, 32], "bytes": 68}]
    out = puna("inspect", path).out
    assert f"no: {found['problem']}" in out
    assert out.replace("\n", "").isprintable()


def test_a_checkpoint_is_read_where_it_is(puna, tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_CACHE", str(tmp_path / "cache"))
    assert facts(puna, write_checkpoint(tmp_path / "a"))["problem"] is None
    foreign = facts(puna, write_checkpoint(tmp_path / "b", model_type="bert"))
    assert (foreign["architecture"], foreign["metadata"]["hidden_size"]) == ("bert", 64)
    assert "model_type 'bert'" in foreign["problem"]
    assert {tensor["name"] for tensor in foreign["tensors"]} == checkpoint_tensors().keys()
    assert not (tmp_path / "cache").exists()


def test_it_needs_one_model(refusal, tiny):
    assert "give a model" in refusal("inspect")
    assert "once" in refusal("inspect", tiny, "-m", tiny)
