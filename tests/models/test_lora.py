"""Adapters applied as the model runs, against the same model with their terms merged into its weights."""

import gguf
import numpy as np
import pytest

import puna
from puna.errors import PunaError
from puna.models.checkpoints.reader import read_checkpoint
from puna.models.lora import adapted
from puna.models.rearranging import of_floats
from puna.models.source import ModelSource
from tests.kernels.oracle import nmse
from tests.models.checkpoints import write_case
from tests.models.files import values_of
from tests.tiny_model import all_logits, random_tokens, runner_for

TOKENS = random_tokens(40)


def write_adapter(path, family, tensors, metadata=None):
    writer = gguf.GGUFWriter(path, family)
    for key, value in ({"general.type": "adapter", "adapter.type": "lora"} | (metadata or {})).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_pairs(source, names, rank):
    """An adapter's tensors, and what each pair adds to its matrix."""
    random, tensors, products = np.random.default_rng(rank), {}, {}
    for name in names:
        rows, columns = source.tensors[name].shape
        down, up = (
            random.normal(0, columns**-0.5, (rank, columns)),
            random.normal(0, 0.3 * rank**-0.5, (rows, rank)),
        )
        halves = (up, down.T) if name == "token_embd.weight" else (down, up)
        tensors |= {f"{name}.lora_a": halves[0], f"{name}.lora_b": halves[1]}
        products[name] = up @ down
    return tensors, products


def base(folder, case):
    return read_checkpoint(write_case(folder / "base", case), case)


@pytest.mark.parametrize(
    "case", ["llama-linear-biases", "granite", "phi3-longrope", "qwen35", "gemma4-shared-inputs"]
)
def test_two_adapters_equal_merged_weights(backend, tmp_path, case):
    source, step_tokens = base(tmp_path, case), 39  # a prompt, and then one token
    family, tied = source.text("general.architecture"), "output.weight" not in source.tensors
    left_out = ("ssm_conv1d.weight", "token_embd.weight" if tied else "per_layer_token_embd.weight")
    names = [name for name, t in source.tensors.items() if len(t.shape) == 2 and not name.endswith(left_out)]
    (first, adds), (second, more) = (
        random_pairs(source, names[::2], 4),
        random_pairs(source, names[1::2] + names[:6:2], 5),
    )
    adapters = [
        write_adapter(tmp_path / "first.gguf", family, first),
        (write_adapter(tmp_path / "second.gguf", family, second, {"adapter.lora.alpha": 10.0}), -0.25),
    ]
    merged = {
        n: of_floats(values_of(source.tensors[n]) + adds.get(n, 0) - 0.5 * more.get(n, 0), 16) for n in names
    }
    expected, plain, logits = (
        all_logits(runner_for(model, backend), TOKENS, step_tokens)
        for model in (
            ModelSource(source.path, source.metadata, source.tensors | merged),
            source,
            adapted(source, adapters),
        )
    )
    assert nmse(logits, expected) < 1e-4 < 1e-2 < nmse(plain, expected)


def test_load_takes_adapters(tmp_path):
    source = base(tmp_path, "llama-3")
    tensors, _ = random_pairs(source, ["output.weight", "blk.0.attn_v.weight"], 4)
    path = write_adapter(tmp_path / "adapter.gguf", "llama", tensors)

    def answer(**options):
        with puna.load(source, device="none", threads=1, **options) as model:
            return "".join(map(str, all_logits(model.runner, TOKENS, 40).argmax(1)))

    assert answer(lora=[path]) != answer() == answer(lora=[(path, 0)])


def pair(name, rows=128, columns=128, value=1.0):
    return {f"{name}.lora_a": np.ones((4, columns)), f"{name}.lora_b": np.full((rows, 4), value)}


QUERY = "blk.0.attn_q.weight"


@pytest.mark.parametrize(
    ("case", "tensors", "metadata", "cause"),
    [
        ("llama-3", pair(QUERY), {"general.type": "model"}, "not a LoRA adapter"),
        ("llama-3", pair(QUERY), {"adapter.alora.invocation_tokens": [1, 2]}, "aLoRA"),
        ("llama-3", {}, {}, "holds no tensors"),
        ("llama-3", pair("blk.2.attn_q.weight"), {}, "adapts blk.2.attn_q.weight, which base does not have"),
        ("llama-3", pair(QUERY, columns=64), {}, r"attn_q.weight.lora_a has shape \(4, 64\)"),
        ("llama-3", {f"{QUERY}.lora_a": np.ones((4, 128))}, {}, "attn_q.weight.lora_b is missing"),
        (
            "llama-3",
            {"blk.0.attn_norm.weight": np.ones(128)},
            {},
            "attn_norm.weight is not half of a LoRA pair",
        ),
        ("llama-3", pair(QUERY, value=np.nan), {}, "attn_q.weight is NaN"),
        (
            "mixtral",
            pair("blk.0.ffn_up_exps.weight"),
            {},
            "adapting blk.0.ffn_up_exps.weight is not supported",
        ),
        ("gpt2", pair("blk.0.ffn_up.weight", rows=512), {}, "adapting blk.0.ffn_up.weight is not supported"),
        ("qwen3", pair(QUERY), {}, "an adapter for llama, but base is qwen3"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_by_name(tmp_path, case, tensors, metadata, cause):
    path = write_adapter(tmp_path / "adapter.gguf", "gpt2" if case == "gpt2" else "llama", tensors, metadata)
    with pytest.raises(PunaError, match=f"adapter.gguf: .*{cause}"):
        adapted(base(tmp_path, case), [path])
