import gguf
import numpy as np
import pytest

from puna.errors import PunaError
from puna.models.conversion import convert
from puna.models.gguf_file import read_gguf
from tests.models.files import random_values, values_of, write_gguf

TENSORS = {
    "token_embd.weight": random_values(5000, 64),  # more than one chunk
    "blk.0.attn_norm.weight": random_values(64),
    "blk.0.attn_q.weight": random_values(7, 64),
    "blk.0.ffn_down.weight": random_values(3, 40),
    "blk.0.ffn_gate_inp.weight": random_values(2, 64),
    "output.weight": random_values(9, 64),
}


@pytest.fixture
def converted(tmp_path):
    def run(tensors, type_name, metadata=(), **options):
        source = read_gguf(write_gguf(tmp_path / "in.gguf", metadata, tensors))
        convert(source, tmp_path / "out.gguf", type_name, **options)
        return gguf.GGUFReader(tmp_path / "out.gguf")

    return run


@pytest.mark.parametrize(
    ("type_name", "file_type", "expected"),
    [
        ("F32", "ALL_F32", "F32 F32 F32 F32 F32 F32"),
        ("f16", "MOSTLY_F16", "F16 F32 F16 F16 F32 F16"),
        ("BF16", "MOSTLY_BF16", "BF16 F32 BF16 BF16 F32 BF16"),
        ("Q8_0", "MOSTLY_Q8_0", "Q8_0 F32 Q8_0 F16 F32 Q8_0"),
        ("Q4_0", "MOSTLY_Q4_0", "Q4_0 F32 Q4_0 F16 F32 Q8_0"),
    ],
)
def test_each_tensor_gets_its_type(converted, type_name, file_type, expected):
    result = converted(TENSORS, type_name)
    assert [tensor.tensor_type.name for tensor in result.tensors] == expected.split()
    assert result.fields["general.file_type"].contents() == gguf.LlamaFileType[file_type]
    for tensor in result.tensors:
        assert tensor.data.tobytes() == gguf.quantize(TENSORS[tensor.name], tensor.tensor_type).tobytes()


def test_tied_embedding_is_treated_as_the_output(converted):
    assert (
        converted({"token_embd.weight": random_values(2, 32)}, "Q4_0").tensors[0].tensor_type.name == "Q8_0"
    )


def test_metadata_keeps_its_values_and_types(converted, tmp_path):
    metadata = {"n": 3, "x": 0.1, "on": False, "text": "é", "texts": ["a", ""], "ints": [-1], "floats": [0.5]}
    result, original = converted(TENSORS, "F16", metadata), gguf.GGUFReader(tmp_path / "in.gguf")
    for key in metadata:
        assert result.fields[key].types == original.fields[key].types
        assert result.fields[key].contents() == original.fields[key].contents()


def test_dequantizing_is_free_but_requantizing_must_be_asked_for(converted, tmp_path):
    tensors = {"w.weight": (random_values(2, 32), "Q8_0")}
    floats = converted(tensors, "F32").tensors[0].data
    assert np.array_equal(floats, values_of(read_gguf(tmp_path / "in.gguf").tensors["w.weight"]))
    with pytest.raises(PunaError, match="--allow-requantize"):
        converted(tensors, "Q4_0")
    assert converted(tensors, "Q4_0", requantize=True).tensors[0].tensor_type.name == "Q4_0"


@pytest.mark.parametrize(("value", "type_name"), [(np.nan, "Q8_0"), (np.inf, "BF16"), (1e5, "F16")])
def test_failure_leaves_the_old_file_whole(converted, tmp_path, value, type_name):
    (tmp_path / "out.gguf").write_bytes(b"old")
    with pytest.raises(PunaError, match=f"tensor last.weight holds .* {type_name}"):
        converted(TENSORS | {"last.weight": np.full((1, 32), value, np.float32)}, type_name)
    assert (tmp_path / "out.gguf").read_bytes() == b"old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.gguf", "out.gguf"]


def test_full_disk_is_named_and_leaves_nothing(converted, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    source = read_gguf(write_gguf(tmp_path / "in.gguf", (), TENSORS))
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    with pytest.raises(PunaError, match=r"out.gguf: cannot be written: No space left"):
        convert(source, tmp_path / "out.gguf", "F16")
    assert [path.name for path in tmp_path.iterdir()] == ["in.gguf"]
