import os
import random
import struct

import gguf
import numpy as np
import pytest

from puna.errors import PunaError
from puna.models.gguf_file import read_gguf
from tests.models.files import random_values, values_of, write_gguf

METADATA = {"n": 3, "x": 0.25, "on": True, "text": "é\0", "texts": ["a", "", "你好"], "numbers": [1, -2]}
TENSORS = {
    "norm": random_values(8),
    "half": (random_values(2, 8), "F16"),
    "quant": (random_values(3, 32), "Q8_0"),
}


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", METADATA, TENSORS)


def test_reads_what_the_gguf_package_reads(path):
    source = read_gguf(path)
    assert {key: np.asarray(source.metadata[key], object).tolist() for key in METADATA} == METADATA
    assert list(source.tensors) == list(TENSORS)
    for expected in gguf.GGUFReader(path).tensors:
        tensor = source.tensors[expected.name]
        assert (tensor.format.name, tensor.shape) == (expected.tensor_type.name, tuple(expected.shape[::-1]))
        assert tensor.data.tobytes() == expected.data.tobytes()
        assert not tensor.data.flags.writeable


@pytest.mark.parametrize("odd_share", [0, 0.002, 0.3])
def test_long_lists_of_awkward_strings(tmp_path, odd_share):
    rng = random.Random(0)
    odd = [
        b"",
        b"\0",
        b"a\0",
        b"\0a",
        b"\0" * 9,
        b"a\1" + b"\0" * 7 + b"b",
        *(b"x" * n for n in (255, 256, 257)),
    ]
    plain = [b"a", b"the", "é你".encode(), b"\xe4\xbd", b"\xa0", b"y" * 160, b"\1"]
    texts = [rng.choice(odd if rng.random() < odd_share else plain) for _ in range(20_000)]
    source = read_gguf(write_gguf(tmp_path / "model.gguf", {"texts": texts, "b": ["c", "d"], "after": 5}))
    assert [text.encode("utf-8", "surrogateescape") for text in source.texts("texts")] == texts
    assert (source.texts("b"), source.integer("after")) == (["c", "d"], 5)


@pytest.mark.parametrize("size", [2**25 + 1, 2**63, 2**64 - 1])
@pytest.mark.parametrize("place", [5, 1500, 2999])
def test_a_damaged_length_within_a_list_is_named(tmp_path, place, size):
    path = write_gguf(tmp_path / "model.gguf", {"texts": [f"w{index:04}" for index in range(3000)]})
    word = b"w%04d" % place
    path.write_bytes(path.read_bytes().replace(struct.pack("<Q", 5) + word, struct.pack("<Q", size) + word))
    with pytest.raises(PunaError, match=f"claims a string of {size} bytes"):
        read_gguf(path)


def test_the_zeros_of_an_unfinished_download_are_named(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", {"texts": ["word"] * 50_000, "after": 5})
    size = path.stat().st_size
    for length in 1000, size:
        os.truncate(path, length)
    with pytest.raises(PunaError, match="the header is damaged"):
        read_gguf(path)


def test_honours_the_files_alignment(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_custom_alignment(512)
    writer.add_tensor("first", random_values(3))
    writer.add_tensor("second", random_values(5))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert np.array_equal(values_of(read_gguf(tmp_path / "model.gguf").tensors["second"]), random_values(5))


def test_truncation_at_any_byte_is_named(path):
    padding = -3 * 34 % 32
    for size in reversed(range(1, path.stat().st_size - padding)):
        os.truncate(path, size)
        with pytest.raises(PunaError, match=r"model.gguf: the file is incomplete"):
            read_gguf(path)


def test_any_damaged_byte_gives_a_model_or_one_line(path):
    content = path.read_bytes()
    refused = 0
    for position in range(len(content) - 192):
        for byte in (0, 9, 255):
            path.write_bytes(content[:position] + bytes([byte]) + content[position + 1 :])
            try:
                read_gguf(path)
            except PunaError as error:
                assert str(error).isprintable()
                refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.example/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"<!doctype html>", "web page"),
        (b"\2\0\0\0\0\0\0\0{}", "safetensors"),
        (b"tjgg\3\0\0\0", "GGML format"),
        (b"PK\3\4", "not a GGUF file"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\1\0\0\0", "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), f"claims {2**60} tensors"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**40), "limit of 2000000 strings"),
    ],
)
def test_foreign_files_are_named(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(PunaError, match=cause):
        read_gguf(path)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(PunaError, match="no such file"):
        read_gguf(tmp_path / "absent.gguf")
    with pytest.raises(PunaError, match="not a regular file"):
        read_gguf(tmp_path)


def test_unknown_type_names_tensor_and_type(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", tensors={"blk.0.w": np.zeros((1, 256), np.int8)})
    with pytest.raises(PunaError, match=r"tensor blk.0.w has type I8"):
        read_gguf(path)


@pytest.fixture
def shards(tmp_path):
    write_gguf(tmp_path / "model.gguf", METADATA, TENSORS, split_max_tensors=1)
    return sorted(tmp_path.iterdir())


def test_any_shard_gives_the_whole_model(shards):
    assert len(shards) == 3
    for shard in shards:
        source = read_gguf(shard)
        assert (source.path, source.integer("n"), list(source.tensors)) == (shards[0], 3, list(TENSORS))
        assert np.array_equal(values_of(source.tensors["norm"]), TENSORS["norm"])
        assert "split.count" not in source.metadata


def test_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(PunaError, match=r"model-00002-of-00003.gguf, is missing"):
        read_gguf(shards[2])


def test_renamed_or_swapped_shards_are_refused(shards):
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(PunaError, match=r"00002-of-00003.gguf: split.no"):
        read_gguf(shards[0])
    with pytest.raises(PunaError, match="one of 3 shards"):
        read_gguf(shards[0].rename(shards[0].with_name("model.gguf")))
