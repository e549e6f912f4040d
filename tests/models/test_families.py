"""Each family's tiny checkpoint, against the logits of transformers from scripts/reference-families."""

from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from puna.engine.hold import Feed, chunked
from puna.engine.settings import Sampling
from puna.errors import PunaError
from puna.kernels.step import StepShape
from puna.models.architectures import FAMILIES, describe, outline
from puna.models.checkpoints.reader import read_checkpoint
from puna.models.conversion.at_load import quantized
from puna.models.conversion.to_gguf import convert
from puna.models.gguf_file import read_gguf
from puna.models.loader import load_decoder
from puna.models.rearranging import of_floats, rows_of
from tests.engine.small_models import small_source
from tests.kernels import oracle
from tests.kernels.oracle import nmse
from tests.models.checkpoints import (
    COLUMNS,
    CONFIGS,
    EXPERT_WIDTH,
    EXPERTS,
    REFERENCE,
    WIDTH,
    WINDOW,
    weights,
    write_case,
)
from tests.models.files import values_of
from tests.tiny_model import (
    all_logits,
    model_for,
    random_tokens,
    read_logits,
    reference_logits,
    runner_for,
    tiny_source,
)

BOUND = 1e-4


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    def source(case, keys=None, tensors=None):
        """Keys go without the family's name. None removes one, or a tensor."""
        if not (path := root / f"{case}.gguf").exists():
            convert(read_checkpoint(write_case(root / case, case), case), path, None)
        model = read_gguf(path)
        family = model.text("general.architecture")
        metadata = model.metadata | {f"{family}.{key}": value for key, value in (keys or {}).items()}
        kept = (
            {k: v for k, v in each.items() if v is not None}
            for each in (metadata, model.tensors | (tensors or {}))
        )
        return replace(model, metadata=next(kept), tensors=next(kept))

    return source


def reference(case):
    with np.load(REFERENCE) as saved:
        return saved[f"{case} tokens"].tolist(), saved[f"{case} logits"].astype(np.float64)


def error(source, case, backend, step_tokens=512):
    tokens, expected = reference(case)
    return nmse(all_logits(runner_for(source, backend), tokens, step_tokens)[:, COLUMNS], expected)


def test_every_family_has_a_case(converted):
    assert {converted(case).text("general.architecture") for case in CONFIGS} == set(FAMILIES)


@pytest.mark.parametrize("step_tokens", [512, 1], ids=["whole", "singly"])
@pytest.mark.parametrize("case", CONFIGS)
def test_logits_match_transformers(backend, converted, case, step_tokens):
    assert error(converted(case), case, backend, step_tokens) < BOUND


@pytest.mark.parametrize("case", CONFIGS)
def test_two_prompts_in_chunks_with_few_logits(backend, converted, case):
    runner, (tokens, expected) = runner_for(converted(case), backend), reference(case)
    with runner.cache.hold() as first, runner.cache.hold() as second:
        steps = chunked([Feed(first, tokens[:50], 3), Feed(second, tokens, 20)], 37)
        logits = np.vstack([read_logits(runner, step) for step in steps])
    assert nmse(logits[:, COLUMNS], np.vstack([expected[47:50], expected[-20:]])) < BOUND


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("qwen3", {"rope.freq_base": 2e4}),
        ("qwen2-yarn", {"rope.scaling.type": "linear"}),
        ("phi3-longrope", {"rope.scaling.original_context_length": 512}),
        ("mistral3", {"attention.temperature_scale": None}),
        ("gemma3", {"attention.sliding_window": WINDOW + 1}),
        ("gemma2", {"attn_logit_softcapping": 0.0}),
        ("gpt-oss", {"rope.scaling.yarn_truncate": True}),
    ],
    ids=str,
)
def test_a_wrong_setting_would_show(backend, converted, case, keys):
    assert error(converted(case, keys), case, backend) > 10 * BOUND


@pytest.mark.parametrize(
    ("case", "norm"), [("qwen3", "blk.1.attn_k_norm"), ("gemma4-shared-inputs", "blk.3.post_norm")]
)
def test_a_wrong_norm_would_show(backend, converted, case, norm):
    backwards = of_floats(values_of(converted(case).tensors[f"{norm}.weight"])[::-1])
    assert error(converted(case, tensors={f"{norm}.weight": backwards}), case, backend) > 10 * BOUND


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        (
            "gemma2",
            {"attention.sliding_window_pattern": None, "attention.scale": None, "rope.freq_base": None},
        ),
        (
            "gemma3",
            {"attention.sliding_window_pattern": 2, "rope.freq_base_swa": None, "rope.dimension_count": None},
        ),
        ("gpt-oss", {"attention.sliding_window_pattern": None, "rope.scaling.yarn_truncate": None}),
        ("mistral3", {"rope.scaling.attn_factor": None, "rope.scaling.yarn_log_multiplier": 0.5}),
        ("phi3-longrope", {"rope.scaling.type": None, "attention.sliding_window": 262144}),
        ("qwen35", {"attention.recurrent_layers": None, "full_attention_interval": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_as_published_files_have_them(backend, converted, case, keys):
    assert error(converted(case, keys), case, backend) < BOUND


@pytest.mark.parametrize(
    ("case", "whole", "parts"),
    [
        ("qwen2-yarn", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen35moe", "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
        ("qwen35moe", "ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
    ],
)
def test_fused_tensors_give_the_same_model(backend, converted, case, whole, parts):
    tensors, changes = converted(case).tensors, {}
    for kind, axis in ("weight", -2), ("bias", -1):
        names = [f"blk.0.{part}.{kind}" for part in parts]
        if names[0] in tensors:
            fused = np.concatenate([values_of(tensors[name]) for name in names], axis)
            changes |= dict.fromkeys(names) | {f"blk.0.{whole}.{kind}": of_floats(fused, 16)}
    assert error(converted(case, tensors=changes), case, backend) < BOUND


def test_a_block_that_predicts_further_tokens_is_not_run(backend, converted):
    block = {n.replace("blk.1", "blk.2"): t for n, t in converted("qwen35").tensors.items() if "blk.1" in n}
    block["blk.2.nextn.enorm.weight"] = block["blk.2.attn_norm.weight"]
    keys = {
        "block_count": 3,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": np.array([True, False, False]),
    }
    assert error(converted("qwen35", keys, block), "qwen35", backend) < BOUND


def test_layers_that_share_a_cache_have_none_and_may_carry_unused_keys(converted):
    case = "gemma4-shared-inputs"
    spare = {"blk.2.attn_k.weight": converted(case).tensors["blk.0.attn_k.weight"]}
    caches = describe(converted(case, tensors=spare)).caches
    assert [cache[:3] for cache in caches] == [(0, "windowed", WINDOW), (1, "full", 0)]


def test_a_recurrent_cache_is_as_large_as_its_kernel_needs(backend, converted):
    decoder = runner_for(converted("qwen35"), backend).decoder
    assert decoder.architecture.caches[0].bytes == decoder.layers[0].mixer.net.sizes.state_bytes


def test_longrope_takes_its_short_factors_for_a_short_context(converted):
    source = converted("phi3-longrope")
    short, long, unknown = (describe(source, context) for context in (64, 65, None))
    assert (short.context, long.context, unknown) == (64, 512, long)
    for architecture, factor in (short, 1.5), (long, 9):
        assert architecture.layers[0].mixer.frequencies[11] == pytest.approx(1e4 ** (-11 / 12) / factor)


@pytest.mark.parametrize(
    ("case", "layers", "size"), [("gemma2", 46, 48), ("gemma3", 62, 48), ("gemma3", 48, 32)]
)
def test_gemmas_scale_depends_on_its_size(converted, case, layers, size):
    keys = {"attention.scale": None, "attention.sliding_window_pattern": None, "embedding_length": 192}
    assert outline(converted(case, keys | {"block_count": layers})).layers[0].mixer.scale == size**-0.5


@pytest.mark.parametrize(
    ("case", "layer"),
    [
        ("llama-3", ["project", "attend", "accumulate", "project", "accumulate"]),
        ("granite", ["project", "attend", "accumulate", "project", "accumulate"]),
        ("qwen3moe", ["project", "attend", "accumulate", "project", "consult"]),
    ],
)
def test_a_layer_is_five_operations(backend, converted, case, layer):
    source, ops = converted(case), Mock()
    decoder, room = load_decoder(source, describe(source), backend), StepShape(1, 1, 1, 1, generating=True)
    decoder.record(ops, room, [backend.rows(*shape) for shape in decoder.activation_shapes(room)], [None] * 2)
    assert [call[0] for call in ops.method_calls][-11:] == [*layer, *layer, "project"]


def test_mxfp4_experts_keep_their_values(tmp_path):
    random, tensors, expected = np.random.default_rng(0), {}, {}
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, values in weights("gpt-oss").items():
        if name.endswith("_proj"):
            _, columns, rows = values.shape
            codes = random.integers(16, size=(EXPERTS, rows, columns // 32, 32), dtype=np.uint8)
            scales = random.integers(120, 126, size=codes.shape[:3], dtype=np.uint8)
            tensors |= {
                name: None,
                f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4,
                f"{name}_scales": scales,
            }
            exact = np.append(levels, -levels)[codes] * 2.0 ** (scales[..., None] - 127.0)
            expected[name] = exact.reshape(EXPERTS, rows, columns).swapaxes(1, 2).astype(np.float32)
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    packed = read_checkpoint(write_case(tmp_path / "packed", "gpt-oss", config, tensors), "tiny").tensors
    plain = read_checkpoint(write_case(tmp_path / "plain", "gpt-oss", tensors=expected), "tiny").tensors
    assert Counter(tensor.format.name for tensor in packed.values())["MXFP4"] == 6
    assert all(np.array_equal(values_of(packed[name]), values_of(plain[name])) for name in plain)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("gemma3", "vision_tower.vision_model.post_layernorm.weight"),
        ("gemma4-shared-inputs", "model.embed_audio.embedding_projection.weight"),
        ("gemma4-unified", "model.vision_embedder.patch_dense.weight"),
        ("mistral3", "multi_modal_projector.norm.weight"),
        ("qwen35", "model.visual.merger.norm.weight"),
        ("qwen35", "mtp.layers.0.input_layernorm.weight"),
        ("gpt2", "h.0.attn.bias"),
    ],
)
def test_what_is_not_the_text_model_is_left_out(tmp_path, converted, case, name):
    source = read_checkpoint(write_case(tmp_path, case, tensors={name: np.ones(4)}), case)
    assert set(source.tensors) == set(converted(case).tensors)


def test_gemma4_as_newer_transformers_saves_it(backend, tmp_path):
    case = "gemma4-k=v-experts"
    config = {"per_layer_config": {"01": {"head_dim": 64, "num_key_value_heads": 1}}}
    config |= {"global_head_dim": None, "num_global_key_value_heads": None}
    assert error(read_checkpoint(write_case(tmp_path, case, config), case), case, backend) < BOUND


@pytest.mark.parametrize(
    ("case", "config", "tensors", "cause"),
    [
        ("qwen3moe", {"norm_topk_prob": False}, {}, "norm_topk_prob"),
        (
            "qwen3moe",
            {},
            {"model.layers.1.mlp.experts.2.up_proj.weight": None},
            "experts like .*up_proj.weight are missing",
        ),
        (
            "qwen3",
            {},
            {"model.layers.0.self_attn.q_norm.weight": None},
            "layers.0.self_attn.q_norm.weight is missing",
        ),
        (
            "qwen2-yarn",
            {},
            {"model.layers.0.self_attn.q_norm.weight": np.ones(32)},
            "q_norm.weight would go unused",
        ),
        ("qwen35", {"linear_conv_kernel_dim": 3}, {}, "conv_kernel"),
        ("qwen35", {"linear_num_key_heads": 3}, {}, "a delta net with 3 key heads"),
        ("qwen3", {"vocab_size": 2**31 - 1}, {}, "vocab_size should be a whole number from 1 to 1048576"),
        ("gemma3", {"sliding_window": 2**31 - 1}, {}, "sliding_window should be"),
        ("qwen3moe", {"num_experts": 1025}, {}, "expert_count should be"),
        ("qwen3moe", {"num_experts_per_tok": 9}, {}, "expert_used_count should be"),
        ("gemma4-shared-inputs", {"hidden_size_per_layer_input": 30}, {}, "multiple of 4"),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}, {}, "no_rope_layers"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, {}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
        ("gemma4-shared-inputs", {"num_kv_shared_layers": 3}, {}, "layer 1 shares a cache"),
        ("gpt-oss", {"swiglu_limit": 5}, {}, "swiglu_limit"),
        ("gpt2", {"activation_function": "relu"}, {}, "activation_function"),
        ("gpt2", {}, {"h.0.mlp.c_fc.weight": np.ones(WIDTH)}, "h.0.mlp.c_fc.weight has shape"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(tmp_path, case, config, tensors, cause):
    with pytest.raises(PunaError, match=cause):
        read_checkpoint(write_case(tmp_path, case, config, tensors), case)


def test_learned_positions_limit_the_context(backend, converted):
    assert describe(converted("llama-3"), 513).context == describe(converted("gpt2"), 512).context
    with pytest.raises(PunaError, match="knows 512 positions, so the context cannot be 513"):
        describe(converted("gpt2"), 513)
    model = model_for(converted("gpt2"), backend)
    with pytest.raises(PunaError, match="knows 512 positions"):
        model.generate([1], context=513)
    list(generation := model.generate([1] * 510, max_tokens=9, sampling=Sampling(ignore_eos=True)))
    assert (len(generation.tokens), generation.finish_reason) == (2, "length")


def test_granite_can_switch_rope_off(backend):
    llama, tokens = tiny_source(), random_tokens(20)
    metadata = {key.replace("llama.", "granite."): value for key, value in llama.metadata.items()}
    metadata |= {
        "general.architecture": "granite",
        "granite.logit_scale": 1.0,
        "granite.rope.scaling.finetuned": False,
    }
    logits = all_logits(runner_for(replace(llama, metadata=metadata), backend), tokens, 19)
    assert nmse(logits, reference_logits(llama, tokens, frequencies=np.zeros(32))) < BOUND
    assert nmse(logits, reference_logits(llama, tokens)) > 10 * BOUND


@pytest.mark.parametrize("step_tokens", [512, 1], ids=["whole", "singly"])
@pytest.mark.parametrize(
    ("case", "name", "first"),
    [("gemma3", "ffn_up", 0), ("gemma4-k=v-experts", "ffn_gate_up_exps", EXPERT_WIDTH)],
)
def test_gemmas_activations_may_pass_the_range_of_f16(backend, converted, case, name, first, step_tokens):
    """The rows from `first` on are up's. The norm after the block undoes their factor."""
    up = values_of(converted(case).tensors[f"blk.0.{name}.weight"]).copy()
    up[..., first:, :] *= 2.0**16
    source = converted(case, tensors={f"blk.0.{name}.weight": of_floats(up, 16)})
    assert error(source, case, backend, step_tokens) < BOUND


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_K_M", "FP8"])
@pytest.mark.parametrize("name", ["gpt2-124m", "qwen35-35b-a3b", "gpt-oss-20b", "gemma4-26b-a4b"])
def test_a_quantized_model_runs_as_its_weights_would_in_f32(backend, name, type_name):
    """The bound is five int8 matmuls'. The median passes over tokens that rounding sends to other experts."""
    source = quantized(small_source(name), type_name, threads=1)
    coded = {key: tensor for key, tensor in source.tensors.items() if tensor.format.block_weights > 1}
    plain = {key: of_floats(oracle.weights(rows_of(t)).reshape(t.shape)) for key, t in coded.items()}
    both = source, replace(source, tensors=source.tensors | plain)
    logits = (all_logits(runner_for(each, backend), random_tokens(40), 39) for each in both)
    assert len(coded) >= 8 and np.median(list(map(nmse, *logits))) < 1e-3
