import json
import os

import numpy as np
import pytest

from puna.errors import PunaError
from puna.models.checkpoints.json_file import MAX_JSON_VALUES
from puna.models.checkpoints.safetensors_file import INDEX, read_safetensors, read_stored, weight_names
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
        ({"shape": [2] + [1] * 8}, "damaged"),
        ({"shape": [0, 2**70], "data_offsets": [0, 0]}, "damaged"),
        ({"data_offsets": [4, 12]}, "'a' overlaps another"),
        ({"more": "," * MAX_JSON_VALUES}, "more than the limit"),
        ({"data_offsets": [-8, 0]}, "damaged"),
    ],
)
def test_bad_entries_are_refused(tmp_path, change, cause):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"a": entry | change, "b": entry | {"data_offsets": [8, 16]}}).encode()
    (tmp_path / "w").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    with pytest.raises(PunaError, match=cause):
        read_safetensors(tmp_path / "w")


def test_a_tensor_in_two_shards_is_refused(tmp_path):
    for name in "12":
        write_safetensors(tmp_path / name, {"a": random_values(2)})
    (tmp_path / INDEX).write_text('{"weight_map": {"a": "1", "b": "2"}}')
    with pytest.raises(PunaError, match="'a' is in another file too"):
        read_stored(tmp_path)


def test_pickles_and_shards_elsewhere_are_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(PunaError, match="pickled"):
        weight_names(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(PunaError, match="in the same folder"):
        weight_names(tmp_path)
