from dataclasses import replace

import gguf
import numpy as np
import pytest

from puna.errors import PunaError
from puna.kernels.formats import Tensor
from puna.kernels.quantizing import recoding
from puna.kernels.quantizing.blocks import quantize
from puna.models.conversion.at_load import quantized
from puna.models.conversion.mixes import Recipe
from puna.models.conversion.to_gguf import Conversion, convert
from puna.models.gguf_file import read_gguf
from tests.models.files import random_values, values_of, write_gguf

TENSORS = {
    "token_embd.weight": random_values(500, 64),
    "blk.0.attn_norm.weight": random_values(63),
    "blk.0.attn_q.weight": random_values(7, 64),
    "blk.0.ffn_down.weight": random_values(3, 40),
    "blk.0.ffn_gate_inp.weight": random_values(2, 64),
    "blk.0.ffn_up_exps.weight": random_values(2, 5, 256),
    "blk.0.ffn_up_exps.bias": random_values(2, 32),
    "output.weight": random_values(9, 256),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(recoding, "_CPU_PIECE_WEIGHTS", 5000)
    monkeypatch.setattr(recoding, "_GPU_PIECE_WEIGHTS", 5000)


@pytest.fixture
def gpu(xp):
    return None if xp is np else 0


@pytest.fixture
def converted(tmp_path):
    def run(tensors, type_name, metadata=(), gpu=None, **options):
        source = read_gguf(write_gguf(tmp_path / "in.gguf", metadata, tensors))
        run.squares = Conversion(source, Recipe(type_name, **options), gpu, 3).write(tmp_path / "out.gguf")
        return gguf.GGUFReader(tmp_path / "out.gguf")

    return run


@pytest.mark.parametrize(
    ("type_name", "file_type", "expected"),
    [
        ("F32", "ALL_F32", "F32 F32 F32 F32 F32 F32 F32 F32"),
        ("F16", "MOSTLY_F16", "F16 F32 F16 F16 F32 F16 F32 F16"),
        ("BF16", "MOSTLY_BF16", "BF16 F32 BF16 BF16 F32 BF16 F32 BF16"),
        ("Q8_0", "MOSTLY_Q8_0", "Q8_0 F32 Q8_0 F16 F32 Q8_0 F32 Q8_0"),
        ("Q4_0", "MOSTLY_Q4_0", "Q4_0 F32 Q4_0 F16 F32 Q4_0 F32 Q6_K"),
        ("Q4_K_M", "MOSTLY_Q4_K_M", "Q5_0 F32 Q5_0 F16 F32 Q4_K F32 Q6_K"),
    ],
)
def test_each_tensor_gets_its_type(converted, gpu, type_name, file_type, expected):
    result = converted(TENSORS, type_name, gpu=gpu)
    assert [tensor.tensor_type.name for tensor in result.tensors] == expected.split()
    assert result.fields["general.file_type"].contents() == gguf.LlamaFileType[file_type]
    for tensor in result.tensors:
        original, kind = TENSORS[tensor.name], tensor.tensor_type
        error = np.square(gguf.dequantize(tensor.data, kind) - original).sum()
        assert error < 0.01 * np.square(original).sum()
        assert converted.squares[tensor.name] == pytest.approx((error, np.square(original).sum()), rel=1e-3)
        if kind.name in ("F32", "F16", "BF16"):
            assert tensor.data.tobytes() == gguf.quantize(original, kind).tobytes()


def test_each_expert_has_its_own_importance(converted):
    name, importances = "blk.0.ffn_up_exps.weight", np.exp(3 * random_values(2, 256))
    result = converted({name: TENSORS[name]}, "Q4_K_S", importances={name: importances})
    expected = [quantize(expert, "Q4_K", own) for expert, own in zip(TENSORS[name], importances, strict=True)]
    assert np.array_equal(result.tensors[0].data, expected)


def test_metadata_keeps_its_values_and_types(converted, tmp_path):
    metadata = {"n": 3, "x": 0.1, "on": False, "text": "é", "texts": ["a", ""], "ints": [-1], "floats": [0.5]}
    result, original = converted(TENSORS, "F16", metadata), gguf.GGUFReader(tmp_path / "in.gguf")
    for key in metadata:
        assert result.fields[key].types == original.fields[key].types
        assert result.fields[key].contents() == original.fields[key].contents()


def test_dequantizing_is_free_but_requantizing_must_be_asked_for(converted, gpu, tmp_path):
    tensors = {"w.weight": (random_values(2, 32), "Q8_0")}
    floats = np.array(converted(tensors, "F32", gpu=gpu).tensors[0].data)
    assert np.array_equal(floats, values_of(read_gguf(tmp_path / "in.gguf").tensors["w.weight"]))
    with pytest.raises(PunaError, match="--allow-requantize"):
        converted(tensors, "Q4_0")
    again = converted(tensors, "Q4_0", gpu=gpu, requantize=True).tensors[0]
    assert again.tensor_type.name == "Q4_0"
    np.testing.assert_allclose(gguf.dequantize(again.data, again.tensor_type), floats, atol=0.4)


def test_quantizing_at_load_gives_the_files_bytes_and_only_when_asked(converted, gpu, tmp_path):
    written, source, reads = converted(TENSORS, "Q4_K_M", gpu=gpu), read_gguf(tmp_path / "in.gguf"), []
    watched = {
        name: Tensor(tensor.format, tensor.shape, lambda tensor=tensor: reads.append(tensor) or tensor.data)
        for name, tensor in source.tensors.items()
    }
    result = quantized(replace(source, tensors=watched), "q4_k", gpu)
    assert (result.weight_bytes, reads) == (sum(tensor.n_bytes for tensor in written.tensors), [])
    for tensor in written.tensors:
        assert result.tensors[tensor.name].data.tobytes() == tensor.data.tobytes()


@pytest.mark.parametrize(
    ("value", "type_name", "shape"),
    [
        (np.nan, "Q8_0", (300, 32)),
        (np.inf, "BF16", (1, 32)),
        (1e5, "F16", (1, 32)),
        (1e6, "Q4_0", (1, 32)),
        (np.nan, "F32", (3,)),
    ],
)
def test_failure_leaves_the_old_file_whole(converted, gpu, tmp_path, value, type_name, shape):
    (tmp_path / "out.gguf").write_bytes(b"old")
    last = random_values(*shape)
    last.flat[-1] = value
    with pytest.raises(PunaError, match=f"tensor last.weight holds {value}, .* {type_name}"):
        converted(TENSORS | {"last.weight": last}, type_name, gpu=gpu)
    assert (tmp_path / "out.gguf").read_bytes() == b"old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.gguf", "out.gguf"]


def test_a_disk_that_fills_is_named_and_leaves_nothing(tmp_path):
    resource = pytest.importorskip("resource")
    source = read_gguf(write_gguf(tmp_path / "in.gguf", (), TENSORS))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        with pytest.raises(PunaError, match=r"out.gguf: cannot be written: File too large"):
            convert(source, tmp_path / "out.gguf", "F16")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["in.gguf"]
