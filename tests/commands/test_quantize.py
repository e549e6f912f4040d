import gguf
import pytest

from puna.commands.quantize import quantize
from puna.errors import PunaError
from tests.models.files import random_values, write_checkpoint, write_gguf


def test_checkpoint_to_f32_to_q4_0_equals_going_straight_there(tmp_path, capsys):
    folder = str(write_checkpoint(tmp_path / "tiny", dtype="BF16"))
    quantize(folder, tmp_path / "f32.gguf", "F32")
    quantize(str(tmp_path / "f32.gguf"), tmp_path / "second.gguf", "q4_0")
    quantize(folder, tmp_path / "straight.gguf", "Q4_0")
    assert (tmp_path / "second.gguf").read_bytes() == (tmp_path / "straight.gguf").read_bytes()
    assert gguf.GGUFReader(tmp_path / "straight.gguf").tensors[0].tensor_type.name == "Q4_0"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("out", "type_name", "cause"),
    [
        ("m-00002-of-00002.gguf", "F16", "would replace the input"),
        ("notes.txt", "F16", "left alone"),
        ("absent/out.gguf", "F16", "there is no folder"),
        ("out.gguf", "Q4_K_M", "cannot convert to 'Q4_K_M'; the choices are"),
    ],
)
def test_refusals_change_nothing(tmp_path, out, type_name, cause):
    write_gguf(tmp_path / "m.gguf", (), {"a": random_values(2), "b": random_values(3)}, split_max_tensors=1)
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(PunaError, match=cause):
        quantize(str(tmp_path / "m-00001-of-00002.gguf"), tmp_path / out, type_name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
