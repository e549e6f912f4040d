import os
import signal
import struct

import gguf
import numpy as np
import pytest

from puna.models.conversion import to_gguf
from tests.models.files import random_values, write_checkpoint, write_gguf

NAME = "blk.0.ffn_up.weight"
TENSORS = {"token_embd.weight": random_values(4, 256), NAME: random_values(8, 256)}
IMPORTANCE = np.exp(3 * random_values(1, 256))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_gguf("in.gguf", (), TENSORS)
    write_gguf("imatrix.gguf", (), {f"{NAME}.in_sum2": IMPORTANCE, f"{NAME}.counts": np.ones((1, 1))})
    legacy = struct.pack(f"<II{len(NAME)}sII", 1, len(NAME), NAME.encode(), 1, 256) + IMPORTANCE.tobytes()
    (tmp_path / "imatrix.dat").write_bytes(legacy)
    return tmp_path


def formats(path="out.gguf"):
    return [tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors]


def test_checkpoint_to_f32_to_q4_0_equals_going_straight_there(puna, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "tiny", dtype="BF16")
    puna("quantize", checkpoint, tmp_path / "f32.gguf", "F32")
    puna("quantize", tmp_path / "f32.gguf", tmp_path / "second.gguf", "q4_0", "-t", 1)
    assert puna("quantize", checkpoint, tmp_path / "straight.gguf", "Q4_0")[:2] == (0, "")
    assert (tmp_path / "second.gguf").read_bytes() == (tmp_path / "straight.gguf").read_bytes()
    assert "Q4_0" in formats(tmp_path / "straight.gguf")


def test_the_report_has_sizes_and_errors(puna, folder):
    report = puna("quantize", "in.gguf", "out.gguf", "Q4_K").err
    tensor = gguf.GGUFReader("out.gguf").tensors[1]
    error = np.linalg.norm(gguf.dequantize(tensor.data, tensor.tensor_type) - TENSORS[NAME])
    assert f"{error / np.linalg.norm(TENSORS[NAME]):.3%} in {NAME}" in report
    assert "on CPU (" in report and "Q4_K_M" in report and "5.19 bits a weight" in report


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "Q6_K Q4_K"),
        ("--pure", "Q4_K Q4_K"),
        ("--leave-output-tensor", "F32 Q4_K"),
        ("--output-tensor-type q8_0", "Q8_0 Q4_K"),
        ("--token-embedding-type f16 --tensor-type ffn_up=q4_0 --tensor-type weight=q8_0", "F16 Q4_0"),
    ],
)
def test_overrides_and_their_dry_runs(puna, folder, flags, expected):
    listing = puna("quantize", "--dry-run", *flags.split(), "in.gguf", "out.gguf", "Q4_K_S").out
    assert [line.split("-> ")[1].split()[0] for line in listing.splitlines()] == expected.split()
    assert not os.path.exists("out.gguf")
    puna("quantize", *flags.split(), "in.gguf", "out.gguf", "Q4_K_S")
    assert formats() == expected.split()


def test_an_importance_matrix_of_either_kind_lowers_the_error_that_counts(puna, folder):
    errors = []
    for flags in [], ["--imatrix", "imatrix.gguf"], ["--imatrix", "imatrix.dat"]:
        assert puna("quantize", *flags, "in.gguf", "out.gguf", "Q4_K_S").code == 0
        tensor = gguf.GGUFReader("out.gguf").tensors[1]
        errors.append(
            (IMPORTANCE * (gguf.dequantize(tensor.data, tensor.tensor_type) - TENSORS[NAME]) ** 2).sum()
        )
    assert errors[1] == errors[2] < errors[0] / 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m-00001-of-00002.gguf m-00002-of-00002.gguf F16", "would replace the input"),
        ("in.gguf ./in.gguf Q4_0", "would replace the input"),
        ("in.gguf imatrix.gguf Q4_0 --imatrix imatrix.gguf", "would replace the input"),
        ("in.gguf notes.txt F16", "left alone"),
        ("in.gguf absent/out.gguf F16", "there is no folder"),
        ("in.gguf out.gguf IQ2_S", "cannot convert to 'IQ2_S'; the choices are"),
        ("in.gguf out.gguf Q2_K_S", "needs an importance matrix"),
        ("in.gguf out.gguf Q4_0 --imatrix notes.txt", "not a whole importance matrix"),
        ("in.gguf out.gguf Q4_0 --imatrix in.gguf", "not an importance matrix"),
        ("in.gguf out.gguf Q4_0 --imatrix short.gguf", "has 32 inputs, not 256"),
        ("in.gguf out.gguf Q4_0 --imatrix nan.gguf", "negative or not finite"),
        ("in.gguf out.gguf Q4_0 --tensor-type Q8_0", "takes REGEX=FORMAT"),
        ("in.gguf out.gguf Q4_0 --tensor-type (=Q8_0", "not a regular expression"),
        ("in.gguf out.gguf Q4_0 --tensor-type ffn_upp=Q8_0", "no tensor's name matches 'ffn_upp'"),
        ("in.gguf out.gguf Q4_0 --output-tensor-type Q4_K_M", "cannot be written as 'Q4_K_M'"),
        ("in.gguf out FP8", "cannot be made from a GGUF"),
        ("in.gguf out HQQ4 --pure", "HQQ4 has no mixes"),
        ("in.gguf out.gguf Q4_0 -dev tpu", "unknown device"),
    ],
)
def test_refusals_change_nothing(refusal, folder, line, cause):
    write_gguf(folder / "m.gguf", (), {"a": random_values(2), "b": random_values(3)}, split_max_tensors=1)
    write_gguf("short.gguf", (), {f"{NAME}.in_sum2": np.ones(32)})
    write_gguf("nan.gguf", (), {f"{NAME}.in_sum2": IMPORTANCE * np.nan})
    (folder / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert cause in refusal("quantize", *line.split())
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_the_old_file(puna, folder, monkeypatch, number):
    (folder / "out.gguf").write_bytes(b"old")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(to_gguf, "padding", lambda _: signal.raise_signal(number))
    code, _, notes = puna("quantize", "in.gguf", "out.gguf", "Q8_0")
    assert (code, notes.splitlines()[-1]) == (130, "puna: interrupted, so out.gguf was not written")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_folder_of_fp8_and_back_to_a_gguf(puna, refusal, tmp_path):
    checkpoint, fp8 = write_checkpoint(tmp_path / "tiny", dtype="BF16"), tmp_path / "fp8"
    assert "Would write" in puna("quantize", checkpoint, fp8, "fp8", "--dry-run").err and not fp8.exists()
    assert ", error 2." in puna("quantize", checkpoint, fp8, "fp8").err
    assert "already FP8" in refusal("quantize", fp8, tmp_path / "back.gguf", "Q8_0")
    puna("quantize", fp8, tmp_path / "back.gguf", "F32")
    puna("quantize", checkpoint, tmp_path / "exact.gguf", "F32")
    back, exact = (
        {t.name: t.data for t in gguf.GGUFReader(tmp_path / f"{n}.gguf").tensors} for n in ("back", "exact")
    )
    errors = [np.linalg.norm(back[name] - values) / np.linalg.norm(values) for name, values in exact.items()]
    assert 0.01 < max(errors) < 0.04


def test_quantizing_at_load_answers_as_the_written_file_does(puna, tiny, tmp_path):
    flags = "-p", "Hello there", "-n", 12, "--seed", 1, "-t", 1, "--ignore-eos"
    puna("quantize", tiny, tmp_path / "q.gguf", "Q2_K")
    at_load = puna("run", "-m", tiny, "--quantize", "Q2_K", *flags)
    assert (at_load.code, at_load.out) == (0, puna("run", "-m", tmp_path / "q.gguf", *flags).out)
    assert at_load.out != puna("run", "-m", tiny, *flags).out
