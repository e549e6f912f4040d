import pytest

from puna.errors import PunaError
from puna.models.hub import choose_files


@pytest.mark.parametrize(
    ("tag", "offered", "expected"),
    [
        (None, "m-F16 m-Q8_0 m-Q4_K_M", "m-Q4_K_M"),
        (None, "m-F16 m.q8_0", "m.q8_0"),
        (None, "imatrix mmproj-Q8_0 mtp-m-Q4_K_M z-Q2_K", "z-Q2_K"),
        ("f16", "m-BF16 m-F16 mmproj-F16", "m-F16"),
        ("Q4_K", "m-Q4_K_M m-Q4_K", "m-Q4_K"),
        ("Q4_K_XL", "m-Q4_K_M m-UD-Q4_K_XL", "m-UD-Q4_K_XL"),
        ("Compact", "X-I-Compact X-Compact", "X-Compact"),
        ("I-Compact", "X-I-Compact X-Compact", "X-I-Compact"),
        ("a-Q8_0.gguf", "a-Q8_0 b-Q8_0", "a-Q8_0"),
        (
            "Q8_0",
            "m-F16 q/m-Q8_0-00002-of-00002 q/m-Q8_0-00001-of-00002",
            "q/m-Q8_0-00001-of-00002 q/m-Q8_0-00002-of-00002",
        ),
    ],
)
def test_tags_choose_files(tag, offered, expected):
    chosen = choose_files("o/m", tag, [f"{name}.gguf" for name in offered.split()])
    assert chosen == [f"{name}.gguf" for name in expected.split()]


def test_checkpoint_files_leave_out_other_copies_of_the_weights():
    needed = [
        "config.json",
        "tokenizer.json",
        "model.safetensors.index.json",
    ]
    offered = [*needed, "consolidated.safetensors", "tokenizer.model", "pytorch_model.bin", "onnx/model.onnx"]
    assert choose_files("o/m", None, offered) == choose_files("o/m", "q8_0", offered) == needed


@pytest.mark.parametrize(
    ("tag", "offered", "message"),
    [
        ("F16", ["m-BF16.gguf"], "has no F16; the choices are m-BF16.gguf"),
        ("Q8_0", ["a-Q8_0.gguf", "b-Q8_0.gguf"], "any of a-Q8_0.gguf, b-Q8_0.gguf"),
        ("IQ2_S", ["config.json", "model.safetensors"], "has no IQ2_S; .* Q4_K_M"),
        (None, ["config.json", "pytorch_model.bin"], "only in pytorch_model.bin, a pickle"),
        (None, ["config.json", "qmodel.pt"], "only in qmodel.pt, a pickle"),
        (None, ["config.json"], "neither a GGUF nor a safetensors"),
    ],
)
def test_unclear_requests_list_the_choices(tag, offered, message):
    with pytest.raises(PunaError, match=message):
        choose_files("o/m", tag, offered)
