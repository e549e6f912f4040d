import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from puna.errors import PunaError
from puna.kernels.formats import FORMATS
from puna.models.checkpoints.json_file import read_fields, read_json
from puna.models.checkpoints.reader import read_checkpoint
from puna.models.checkpoints.safetensors_file import read_safetensors
from puna.models.checkpoints.scaled import logical_tensors
from puna.models.conversion import at_load
from puna.models.conversion.at_load import quantize_source
from puna.models.conversion.mixes import SCALED_TYPES
from puna.models.conversion.to_folder import write_folder
from puna.models.rearranging import computed
from puna.models.source import ModelSource
from puna.models.vectors import floats
from tests.kernels.oracle import nmse, random_tensor, weights
from tests.models.checkpoints import write_case
from tests.models.files import checkpoint_tensors, write_checkpoint
from tests.tiny_model import all_logits, runner_for

ERRORS = {"FP8": 8e-4, "INT8": 8e-5, "HQQ8": 5e-5, "HQQ4": 0.01, "HQQ3": 0.04, "HQQ2": 0.2, "HQQ1": 2}
"""A little above the NMSE that so many levels leave in normal weights."""
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "é in", dtype="BF16")


def tensors_in(folder):
    config = read_fields(folder / "config.json")
    return logical_tensors(config, read_safetensors(folder / "model.safetensors"))


@pytest.mark.parametrize("name", SCALED_TYPES)
def test_a_folder_reads_back_with_the_error_reported(folder, tmp_path, xp, name):
    written = write_folder(folder, out := tmp_path / "out", name, xp)
    before, after = tensors_in(folder), tensors_in(out)
    assert before.keys() == after.keys() and sorted(os.listdir(out)) == sorted(os.listdir(folder))
    chosen = [key for key in before if "_proj" in key]
    assert {after[key].format.name for key in chosen} == {name}
    assert all(np.array_equal(before[key].data, after[key].data) for key in before if key not in chosen)
    error = nmse(
        *(np.concatenate([weights(side[key]).ravel() for key in chosen]) for side in (after, before))
    )
    assert written.nmse == pytest.approx(error, rel=1e-3) and error < ERRORS[name]
    content = (out / "model.safetensors").read_bytes()
    assert written.bytes_after == len(content) - 8 - int.from_bytes(content[:8], "little")
    assert "lm_head" in json.dumps(read_json(out / "config.json")["quantization_config"])


@pytest.mark.parametrize(
    ("case", "name"), [("qwen35moe", "FP8"), ("phi3-window", "HQQ4"), ("llama-3", "INT8")]
)
def test_a_folder_runs_as_its_weights_would_in_f32(backend, tmp_path, case, name):
    write_folder(write_case(tmp_path / "in", case), tmp_path / "out", name, np)
    original, source = (read_checkpoint(tmp_path / side, case) for side in ("in", "out"))
    for key, tensor in source.tensors.items():
        assert nmse(floats(tensor), floats(original.tensors[key])) < 1.5 * ERRORS[name]
        assert tensor.format.name == name or "_exps" not in key
    plain = replace(source, tensors={key: computed(tensor) for key, tensor in source.tensors.items()})
    actual, expected = (all_logits(runner_for(model, backend), [5, 6, 7], 512) for model in (source, plain))
    assert nmse(actual, expected) < (1e-4 if name == "FP8" else 2e-3)  # the others meet int8 activations


@pytest.mark.parametrize("case", ["gpt2", "gpt-oss", "gemma4-k=v-experts"])
def test_what_transformers_could_not_read_is_not_written(tmp_path, case):
    with pytest.raises(PunaError, match="use --quantize"):
        write_folder(write_case(tmp_path / "in", case), tmp_path / "out", "FP8", np)


def test_quantizing_twice_needs_permission(folder, tmp_path):
    write_folder(folder, tmp_path / "a", "HQQ8", np)
    with pytest.raises(PunaError, match="--allow-requantize"):
        write_folder(tmp_path / "a", tmp_path / "b", "INT8", np)
    write_folder(tmp_path / "a", tmp_path / "b", "INT8", np, requantize=True)
    assert nmse(weights(tensors_in(tmp_path / "b")[UP]), checkpoint_tensors()[UP]) < 2e-4


def test_only_an_empty_folder_is_replaced(folder, tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(folder)
    for out in folder, tmp_path / "file", tmp_path / "link", tmp_path:
        with pytest.raises(PunaError, match="left alone"):
            write_folder(folder, out, "FP8", np)
    (tmp_path / "empty").mkdir()
    write_folder(folder, tmp_path / "empty", "FP8", np)
    assert tensors_in(tmp_path / "empty")[UP].format.name == "FP8"


def test_a_gguf_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(PunaError, match="--quantize HQQ4"):
        write_folder(tmp_path / "model.gguf", tmp_path / "out", "HQQ4", np)


@pytest.mark.parametrize(("name", "tensor"), [("FP8", UP), ("HQQ4", UP), ("INT8", "lm_head.weight")])
def test_nan_is_named_and_leaves_nothing(tmp_path, xp, name, tensor):
    tensors = checkpoint_tensors()
    tensors[tensor][3, 5] = np.nan
    folder = write_checkpoint(tmp_path / "in", tensors=tensors)
    with pytest.raises(PunaError, match=f"{tensor}' holds NaN"):
        write_folder(folder, tmp_path / "out", name, xp)
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("trouble", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_trouble_while_writing_leaves_nothing(folder, tmp_path, monkeypatch, trouble):
    def fail(_):
        raise trouble

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(PunaError if isinstance(trouble, OSError) else KeyboardInterrupt):
        write_folder(folder, tmp_path / "out", "FP8", np)
    assert os.listdir(tmp_path) == [folder.name]


def test_a_small_disk_is_found_first_and_a_dry_run_needs_none(folder, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(PunaError, match="MiB free"):
        write_folder(folder, tmp_path / "out", "FP8", np)
    written = write_folder(folder, tmp_path / "out", "FP8", np, dry_run=True)
    assert written.bytes_after < written.bytes_before and os.listdir(tmp_path) == [folder.name]


@pytest.mark.parametrize("name", SCALED_TYPES)
def test_quantizing_at_load_takes_any_source(xp, monkeypatch, name):
    monkeypatch.setattr(at_load, "_BAND_WEIGHTS", 1)
    tensors = {
        "blk.0.attn_q.weight": random_tensor("F16", 203, 96),
        "blk.0.ffn_down.weight": random_tensor("Q8_0", 130, 256),
        "blk.0.ffn_up.weight": random_tensor("F16", 8, 100),
        "blk.0.ffn_gate_inp.weight": random_tensor("F32", 8, 128),
        "output.weight": random_tensor("F16", 8, 128),
    }
    notes = []
    result = quantize_source(ModelSource(Path("m"), {}, tensors), name, xp, notify=notes.append).tensors
    quantize_source(ModelSource(Path("m"), {}, result), name, xp, notify=notes.append)
    assert len(notes) == 1 and "m is already Q8_0, and quantizing twice" in notes[0]
    assert [tensor.format.name for tensor in result.values()] == [name, name, "F16", "F32", "F16"]
    assert result["blk.0.ffn_down.weight"].format == FORMATS[name]
    assert all(nmse(weights(result[key]), weights(tensors[key])) < 1.5 * ERRORS[name] for key in tensors)
