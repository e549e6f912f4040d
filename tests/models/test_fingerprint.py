import shutil

import numpy as np

from puna.models.conversion.to_folder import write_folder
from puna.models.fingerprint import fingerprint
from puna.models.locate import open_model
from tests.models.checkpoints import write_case


def test_a_scaled_checkpoint_is_read_as_it_is_stored(tmp_path, monkeypatch):
    write_case(tmp_path / "floats", "llama-3")
    write_folder(tmp_path / "floats", first := tmp_path / "first", "FP8", np)
    second = shutil.copytree(first, tmp_path / "second")
    monkeypatch.delattr("puna.kernels.quantizing.assembly.pack")
    known = fingerprint(open_model(first, None))
    assert fingerprint(open_model(second, None)) == known
    content = bytearray((second / "model.safetensors").read_bytes())
    content[-1] ^= 1
    (second / "model.safetensors").write_bytes(content)
    assert fingerprint(open_model(second, None)) != known
