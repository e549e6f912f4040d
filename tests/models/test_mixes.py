import re
from collections import Counter
from pathlib import Path

import pytest

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Tensor
from puna.models.conversion.mixes import Recipe, check_type, choose_formats
from puna.models.source import ModelSource

KINDS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")


def model(layers=16, width=256, ffn=512, heads=(8, 2), experts=0, tied=False):
    shapes = {"token_embd.weight": (9, width), "output_norm.weight": (width,)}
    shapes |= {} if tied else {"output.weight": (9, width)}
    for layer in reversed(range(layers)):
        shapes |= {f"blk.{layer}.{kind}.weight": (4, width) for kind in KINDS[:4]}
        for kind, columns in ("ffn_up", width), ("ffn_down", ffn):
            name = f"blk.{layer}.{kind}{'_exps' if experts else ''}.weight"
            shapes[name] = (experts, 4, columns) if experts else (4, columns)
    sizes = {"block_count": layers, "expert_count": experts}
    sizes |= {"attention.head_count": heads[0], "attention.head_count_kv": heads[1]}
    metadata = {"general.architecture": "a", **{f"a.{key}": value for key, value in sizes.items()}}
    tensors = {
        name: Tensor(FORMATS["F16"], shape, lambda: pytest.fail("read")) for name, shape in shapes.items()
    }
    return ModelSource(Path("m"), metadata, tensors)


def chosen(source, mix, **options):
    return {name: f.name for name, f in choose_formats(source, Recipe(check_type(mix), **options)).items()}


def by_layer(formats, kind):
    """The digit of each layer's format."""
    layers = sorted(
        (int(name.split(".")[1]), format) for name, format in formats.items() if f".{kind}" in name
    )
    return "".join(re.search(r"\d", format)[0] for _, format in layers)


@pytest.mark.parametrize(
    ("mix", "values", "down", "output"),
    [
        ("q4_k", "6644644644644666", "6644644644644666", "4"),
        ("Q5_K_M", "6655655655655666", "6655655655655666", "5"),
        ("Q4_K_S", "5555444444444444", "5544444444444444", "4"),
        ("Q3_K_M", "5544444444444444", "5444444444444444", "4"),
        ("Q3_K_L", "5" * 16, "5" * 16, "5"),
        ("Q3_K_S", "3" * 16, "3" * 16, "3"),
        ("Q2_K", "4" * 16, "3" * 16, "3"),
        ("IQ4_XS", "5" * 16, "5544444444444444", "4"),
    ],
)
def test_mixes(mix, values, down, output):
    formats = chosen(model(), mix)
    assert [by_layer(formats, kind) for kind in ("attn_v", "ffn_down", "attn_output")] == [
        values,
        down,
        output * 16,
    ]
    assert (formats["output.weight"], formats["output_norm.weight"]) == ("Q6_K", "F32")
    assert formats["token_embd.weight"] == formats["blk.0.attn_q.weight"] == formats["blk.3.ffn_up.weight"]


def test_rows_that_do_not_fit_fall_back_as_in_smollm2():
    formats = chosen(model(30, 576, 1536, (9, 3), tied=True), "Q4_K_M")
    del formats["output_norm.weight"]
    assert Counter(formats.values()) == {"Q5_0": 166 - 30, "Q4_K": 16, "Q6_K": 14, "Q8_0": 15}  # no ffn_gate
    assert chosen(model(width=40), "IQ4_XS")["output.weight"] == "F16"


def test_an_importance_matrix_changes_the_first_layers():
    importances = {"blk.0.attn_q.weight": None}
    assert chosen(model(), "Q4_0", importances=importances)["blk.1.ffn_down.weight"] == "Q4_1"
    assert chosen(model(), "IQ4_NL", importances=importances)["blk.1.ffn_down.weight"] == "IQ4_NL"
    with pytest.raises(PunaError, match="Q2_K_S needs an importance matrix"):
        chosen(model(), "Q2_K_S", importances=importances)


def test_experts_and_large_models():
    eight = chosen(model(experts=8), "Q4_K_M")
    assert [by_layer(eight, kind)[2] for kind in KINDS] == list("488544")
    assert by_layer(chosen(model(experts=64), "Q4_K_M"), "ffn_down") == "6644644644644666"
    for name, format in chosen(model(experts=64), "MXFP4_MOE").items():
        assert format == ("MXFP4" if "_exps" in name else "F32" if "norm" in name else "Q8_0")
    assert set(by_layer(chosen(model(80), "Q4_K_M"), "attn_v")) == {"5", "6"}


def test_pure_and_overrides():
    assert set(chosen(model(), "Q4_K_M", pure=True).values()) == {"Q4_K", "F32"}
    overrides = [(re.compile(r"blk\.1\."), FORMATS["Q8_0"]), (re.compile("ffn_down|norm"), FORMATS["Q2_K"])]
    formats = chosen(model(), "Q4_K_M", overrides=overrides)
    assert (by_layer(formats, "ffn_down")[:3], formats["output_norm.weight"]) == ("282", "F32")
