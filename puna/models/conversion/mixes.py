"""The format that each tensor gets in a model of a given type: llama-quantize's mixes and fallbacks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from puna.errors import PunaError
from puna.kernels.formats import FORMATS, Format, Tensor
from puna.kernels.operands import Floats
from puna.models.source import ModelSource

FILE_TYPES = {
    "F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q6_K": 18, "Q5_1": 9, "Q5_K_M": 17, "Q5_K_S": 16, "Q5_0": 8,
    "Q4_1": 3, "Q4_K_M": 15, "Q4_K_S": 14, "Q4_0": 2, "IQ4_NL": 25, "IQ4_XS": 30, "MXFP4": 38,
    "MXFP4_MOE": 38, "Q3_K_L": 13, "Q3_K_M": 12, "Q3_K_S": 11, "Q2_K": 10, "Q2_K_S": 21,
}  # fmt: skip
"""The types that can be written, and the value of general.file_type for each."""
SCALED_TYPES = tuple(name for name, format in FORMATS.items() if not format.in_gguf)
"""Those that are written as a folder of safetensors."""
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
_ALWAYS_F32 = re.compile(
    r"_norm\.|ffn_gate_inp|ssm_conv1d|shortconv\.conv|position_embd|token_types|(?<!weight)$"
)
_NEVER_QUANTIZED = re.compile(r"per_layer_model_proj|altup|laurel")
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")


@dataclass(frozen=True, eq=False)
class Recipe:
    type_name: str
    """A key of FILE_TYPES."""
    importances: Mapping[str, Floats] = field(default_factory=dict)
    """By tensor: a number for each column of each expert."""
    pure: bool = False
    overrides: Sequence[tuple[re.Pattern[str], Format]] = ()
    """The first pattern that is found in a matrix's name gives its format."""
    requantize: bool = False


class _Traits(NamedTuple):
    layers: int
    grouped: bool
    """At least four query heads share each key."""
    seventy_billion: bool
    eight_experts: bool
    values: list[str]
    """The names of the matrices that hold attention's values, in the order of their layers."""


def check_type(name: str) -> str:
    """Its usual spelling."""
    known, choices = _ALIASES.get(name.upper(), name.upper()), [*FILE_TYPES, *SCALED_TYPES]
    if known not in choices:
        raise PunaError(f"cannot convert to {name!r}; the choices are {', '.join(choices)}")
    return known


def base_format(type_name: str) -> Format:
    return FORMATS[re.sub(r"_(S|M|L|MOE)$", "", type_name)]


def favoured(index: int, count: int) -> bool:
    """The first and the last eighth of the layers, and every third between, get more bits in an _M mix."""
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


def always_f32(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) < 2 or bool(_ALWAYS_F32.search(name))


def output_name(source: ModelSource) -> str:
    return "output.weight" if "output.weight" in source.tensors else "token_embd.weight"


def choose_formats(source: ModelSource, recipe: Recipe | None) -> dict[str, Format]:
    """With no recipe, matrices keep their formats if GGUF has them."""
    traits, formats = _traits(source), {}
    for name, tensor in source.tensors.items():
        if always_f32(name, tensor.shape):
            formats[name] = FORMATS["F32"]
        elif recipe is None or (_NEVER_QUANTIZED.search(name) and base_format(recipe.type_name).quantized):
            formats[name] = tensor.format if tensor.format.in_gguf else FORMATS["BF16"]
        else:
            formats[name] = _fitting(_wanted(source, name, recipe, traits), tensor)
            _check(source, name, formats[name], recipe)
    for pattern, _ in recipe.overrides if recipe else ():
        if not any(pattern.search(name) for name in formats):
            raise source.error(f"no tensor's name matches {pattern.pattern!r}")
    return formats


def _check(source: ModelSource, name: str, format: Format, recipe: Recipe) -> None:
    held = source.tensors[name].format
    if held.block_weights > 1 and format.quantized and format != held and not recipe.requantize:
        raise source.error(
            f"tensor {name} is already {held.name}, and quantizing twice loses quality; "
            "start from F16 or BF16, or use puna quantize --allow-requantize"
        )
    needs_importance = recipe.type_name == "Q2_K_S" and format.name == "Q2_K" and name.startswith("blk.")
    if needs_importance and name not in recipe.importances:
        raise source.error(
            f"Q2_K_S needs an importance matrix that covers {name}; use puna quantize --imatrix"
        )


def _fitting(format: Format, tensor: Tensor) -> Format:
    choices = format, FORMATS[_FALLBACKS.get(format.name, "F16")], FORMATS["F16"]
    return next(choice for choice in choices if tensor.shape[-1] % choice.block_weights == 0)


def _layer(name: str) -> int:
    return int(match[1]) if (match := re.match(r"blk\.(\d{1,9})\.", name)) else 0


def _traits(source: ModelSource) -> _Traits:
    prefix = f"{source.text('general.architecture')}."

    def size(key: str, default: int = 0) -> int:
        """The first layer's, if each has its own."""
        value = np.ravel(source.metadata.get(prefix + key, default))
        return int(value[0]) if value.size and value.dtype.kind in "iu" else 0

    layers, heads = size("block_count"), size("attention.head_count")
    keys = size("attention.head_count_kv", heads)
    values = sorted(filter(_VALUES.search, source.tensors), key=lambda name: (_layer(name), name))
    return _Traits(
        layers,
        grouped=0 < 4 * keys <= heads,
        seventy_billion=layers == 80 and keys != heads,
        eight_experts=size("expert_count") == 8,
        values=values,
    )


def _wanted(source: ModelSource, name: str, recipe: Recipe, traits: _Traits) -> Format:
    mix, base, shape = recipe.type_name, base_format(recipe.type_name), source.tensors[name].shape
    for pattern, format in recipe.overrides:
        if pattern.search(name):
            return format
    if recipe.pure or not base.quantized:
        return base
    if mix == "MXFP4_MOE":
        return base if len(shape) > 2 and shape[-3] > 1 else FORMATS["Q8_0"]
    if name == output_name(source):
        return FORMATS["Q8_0" if mix == "Q8_0" else "Q6_K"]
    if traits.eight_experts and (name in traits.values or name.endswith("attn_k.weight")):
        return FORMATS["Q8_0"]
    raised = None
    if name in traits.values:
        raised = _for_values(mix, traits.values.index(name), traits)
        if traits.seventy_billion and (raised or base.name) in ("Q3_K", "Q4_K"):
            raised = "Q5_K"
    elif "ffn_down" in name:
        raised = _for_down(mix, _layer(name), traits.layers, bool(recipe.importances))
    elif name.endswith("attn_output.weight") and traits.eight_experts:
        raised = "Q5_K" if re.fullmatch(r"Q2_K|Q[34]_K_[SM]|IQ4_..", mix) else None
    elif name.endswith("attn_output.weight"):
        raised = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix)
    return FORMATS[raised] if raised else base


def _for_values(mix: str, index: int, traits: _Traits) -> str | None:
    return {
        "Q2_K": "Q4_K" if traits.grouped else "Q3_K",
        "Q2_K_S": "Q4_K" if traits.grouped else None,
        "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if index < 4 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if favoured(index, len(traits.values)) else None),
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if traits.grouped else None),
    }.get(mix)


def _for_down(mix: str, layer: int, layers: int, weighted: bool) -> str | None:
    choices = {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if layer < layers // 16 else "Q4_K", "Q3_K_L": "Q5_K"}
    if favoured(layer, layers):
        choices |= {"Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"}
    if layer < layers // 8:
        choices |= {"Q2_K_S": "Q4_K", "Q4_K_S": "Q5_K"}
        choices |= {"Q4_0": "Q4_1", "Q5_0": "Q5_1"} if weighted else {"IQ4_NL": "Q5_K", "IQ4_XS": "Q5_K"}
    return choices.get(mix)
