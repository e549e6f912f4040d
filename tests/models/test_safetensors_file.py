import json
import os

import numpy as np
import pytest

from puna.errors import PunaError
from puna.models.safetensors_file import read_safetensors, weight_names
from tests.models.files import random_values, values_of, write_safetensors


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_reads_each_float_type(tmp_path, dtype):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensors = read_safetensors(write_safetensors(tmp_path / "w", {"a": -values, "b": values}, dtype))
    assert tensors["b"].format.name == dtype
    assert np.array_equal(values_of(tensors["b"]), values)


def test_truncation_at_any_byte_is_named(tmp_path):
    path = write_safetensors(tmp_path / "w", {"a": random_values(2, 3)})
    for size in reversed(range(1, path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(PunaError, match="incomplete"):
            read_safetensors(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": "C64"}, "'a' has type 'C64'"),
        ({"shape": [3]}, "damaged"),
        ({"shape": [-1, -2]}, "damaged"),
        ({"shape": []}, "damaged"),
        ({"shape": "2"}, "damaged"),
        ({"data_offsets": [-8, 0]}, "damaged"),
    ],
)
def test_bad_entries_are_refused(tmp_path, change, cause):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | change}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(PunaError, match=cause):
        read_safetensors(tmp_path / "w")


def test_pickles_and_shards_elsewhere_are_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(PunaError, match="pickled"):
        weight_names(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(PunaError, match="in the same folder"):
        weight_names(tmp_path)
