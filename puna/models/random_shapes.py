"""The sizes and settings of published models, from which random ones are made."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from puna.models.source import Value

Settings = Mapping[str, Value | tuple[int, ...]]
"""GGUF keys without the family's name. A tuple repeats from layer to layer."""


class Shape(NamedTuple):
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    family: str = "llama"
    settings: Settings = MappingProxyType({})

    @property
    def routed(self) -> bool:
        return "expert_count" in self.settings


def _experts(count: int, used: int, width: int) -> dict[str, Value]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


def _yarn(factor: float, context: int) -> dict[str, Value]:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": context,
    }


def _delta_net(value_heads: int) -> dict[str, Value]:
    return {
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": 128 * value_heads,
        "rope.dimension_count": 64,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
    }


_MISTRAL3 = _yarn(16.0, 16384) | {"attention.temperature_scale": 0.1, "rope.scaling.yarn_log_multiplier": 1.0}
_GRANITE = {"embedding_scale": 12.0, "residual_scale": 0.22, "attention.scale": 1 / 128, "logit_scale": 16.0}
_GPT2: Settings = {"context_length": 1024, "attention.layer_norm_epsilon": 1e-5}
_GEMMA3 = {"attention.sliding_window": 1024}
_GEMMA4: Settings = {
    "attention.sliding_window": 1024,
    "attention.sliding_window_pattern": (*[True] * 5, False),
    "attention.head_count_kv": (*[16] * 5, 4),
    "attention.key_length_swa": 256,
    "rope.dimension_count_swa": 256,
    "attention.value_length_swa": 256,
    "embedding_length_per_layer_input": 0,
}
_GEMMA4_MOE: Settings = {**_GEMMA4, **_experts(128, 8, 704), "attention.head_count_kv": (*[8] * 5, 2)}
_GPT_OSS = _experts(32, 4, 2880) | _yarn(32.0, 4096) | {"attention.sliding_window": 128}
_QWEN35_MOE = _delta_net(32) | _experts(256, 8, 512) | {"expert_shared_feed_forward_length": 512}

SHAPES = {
    "llama-tiny": Shape(2, 256, 512, 4, 2, 64, 1024, True),
    "llama-1b": Shape(16, 2048, 8192, 32, 8, 64, 128256, True),
    "llama-3b": Shape(28, 3072, 8192, 24, 8, 128, 128256, True),
    "llama-8b": Shape(32, 4096, 14336, 32, 8, 128, 128256, False),
    "llama-70b": Shape(80, 8192, 28672, 64, 8, 128, 128256, False),
    "mixtral-8x7b": Shape(32, 4096, 14336, 32, 8, 128, 32000, False, "llama", _experts(8, 2, 14336)),
    "mistral3-8b": Shape(34, 4096, 14336, 32, 8, 128, 131072, False, "mistral3", _MISTRAL3),
    "smollm3-3b": Shape(36, 2048, 11008, 16, 4, 128, 128256, True, "smollm3"),
    "granite-8b": Shape(40, 4096, 12800, 32, 8, 128, 49159, True, "granite", _GRANITE),
    "phi4-14b": Shape(40, 5120, 17920, 40, 10, 128, 100352, False, "phi3"),
    "qwen2-7b": Shape(28, 3584, 18944, 28, 4, 128, 152064, False, "qwen2"),
    "qwen3-8b": Shape(36, 4096, 12288, 32, 8, 128, 151936, False, "qwen3"),
    "qwen3-30b-a3b": Shape(48, 2048, 768, 32, 4, 128, 151936, False, "qwen3moe", _experts(128, 8, 768)),
    "qwen35-0.8b": Shape(24, 1024, 3584, 8, 2, 256, 248320, True, "qwen35", _delta_net(16)),
    "qwen35-9b": Shape(32, 4096, 12288, 16, 4, 256, 248320, False, "qwen35", _delta_net(32)),
    "qwen35-35b-a3b": Shape(40, 2048, 512, 16, 2, 256, 248320, False, "qwen35moe", _QWEN35_MOE),
    "gemma2-9b": Shape(42, 3584, 14336, 16, 8, 256, 256000, True, "gemma2"),
    "gemma3-12b": Shape(48, 3840, 15360, 16, 8, 256, 262208, True, "gemma3", _GEMMA3),
    "gemma4-31b": Shape(60, 5376, 21504, 32, 4, 512, 262144, True, "gemma4", _GEMMA4),
    "gemma4-26b-a4b": Shape(30, 2816, 2112, 16, 2, 512, 262144, True, "gemma4", _GEMMA4_MOE),
    "gpt2-124m": Shape(12, 768, 3072, 12, 12, 64, 50257, True, "gpt2", _GPT2),
    "gpt-oss-20b": Shape(24, 2880, 2880, 64, 8, 64, 201088, False, "gpt-oss", _GPT_OSS),
}
