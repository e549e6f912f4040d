"""How a matrix is quantized to FP8, INT8 or HQQ, and the tensors and settings that transformers expects."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from puna.kernels.formats import FORMATS
from puna.kernels.quantizing.arrays import Array, on_host
from puna.kernels.quantizing.hqq import Hqq, layout, quantize_hqq
from puna.kernels.quantizing.scaling import Scaled, quantize_dynamic, quantize_fp8
from puna.models.checkpoints.safetensors_file import Entry
from puna.models.checkpoints.scaled import HQQ_PACKINGS

NOT_TEXT = r".*(vis|audio|mtp|multi_modal)"
"""Matches the start of a name in a tower for images or sound, or in a head that drafts tokens."""

_INTEGERS = {1: "U8", 4: "I32", 8: "I64"}
_TORCH_TYPES = {"F32": "torch.float32", "F16": "torch.float16", "BF16": "torch.bfloat16"}


@dataclass(frozen=True)
class ScaledRecipe:
    name: str
    span: int
    """The side of FP8's blocks, or the size of HQQ's groups."""
    dtype: str = "F16"
    """Of HQQ's scales and zeros."""
    threads: int | None = None

    def quantize(self, x: Array) -> Scaled | Hqq:
        if self.name == "FP8":
            return quantize_fp8(x, (self.span, self.span), self.threads)
        if self.name == "INT8":
            return quantize_dynamic(x, "int8", "token", self.threads)
        return quantize_hqq(x, FORMATS[self.name].bits, self.span, dtype=self.dtype, threads=self.threads)

    def entries(self, name: str, shape: tuple[int, ...]) -> dict[str, Entry]:
        """The tensors that a matrix becomes in a file."""
        (rows, columns), layer = shape, name.removesuffix(".weight")
        if self.name == "FP8":
            parts = {
                "weight": Entry("F8_E4M3", shape),
                "weight_scale_inv": Entry("F32", (rows // self.span, columns // self.span)),
            }
        elif self.name == "INT8":
            parts = {
                "weight_packed": Entry("I32", (rows, columns // 4)),
                "weight_scale": Entry("F32", (rows, 1)),
            }
        else:
            shapes = layout(shape, FORMATS[self.name].bits, self.span, 1)
            parts = {"W_q": Entry("U8" if shapes.cell is np.uint8 else "I32", shapes.packed)}
            parts |= dict.fromkeys(("scale", "zero"), Entry(self.dtype, shapes.scale))
        parts |= {
            key: Entry(_INTEGERS[note.itemsize], note.shape) for key, note in self._notes(shape).items()
        }
        return {f"{layer}.{key}": entry for key, entry in parts.items()}

    def contents(self, result: Scaled | Hqq) -> list[Array]:
        """Of the `entries`, in their order."""
        if isinstance(result, Hqq):
            return [*map(on_host, result[:3]), *self._notes(result.shape).values()]
        codes = result.codes.view(np.uint8) ^ 128 if self.name == "INT8" else result.codes
        return [on_host(codes), on_host(result.scales), *self._notes(codes.shape).values()]

    def settings(self, skipped: list[str]) -> dict[str, Any]:
        """The quantization_config. `skipped` are the modules that keep their floats."""
        if self.name == "FP8":
            scheme = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [self.span] * 2}
            return {"quant_method": "fp8", **scheme, "modules_to_not_convert": skipped}
        if self.name == "INT8":
            # Of its layouts for INT8, this is the only one whose experts transformers reads.
            format = {"format": "pack-quantized"}
            weights = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
            # Where it loads the text model alone, its modules' names lose these prefixes.
            tails = (re.sub(r"^(model\.|language_model\.)+", "", name) for name in skipped)
            patterns = [rf"re:(.*\.)?{re.escape(tail)}$" for tail in tails if not re.match(NOT_TEXT, tail)]
            return {
                "quant_method": "compressed-tensors",
                **format,
                "quantization_status": "compressed",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, **format}},
                "ignore": [*patterns, f"re:{NOT_TEXT}.*"],
            }
        unused = {"scale_quant_params": None, "zero_quant_params": None, "offload_meta": False}
        inner = {"weight_quant_params": self._hqq_parameters(), **unused}
        return {"quant_method": "hqq", "quant_config": inner, "skip_modules": skipped}

    def _notes(self, shape: tuple[int, ...]) -> dict[str, Array]:
        """The settings that are stored with each layer, as small tensors."""
        if not self.name.startswith("HQQ"):
            return {"weight_shape": np.array(shape, np.int64)} if self.name == "INT8" else {}
        bits = FORMATS[self.name].bits
        flags = {"quant_scale": False, "quant_zero": False, "offload_meta": False}
        flags |= {"encoded_state_dict": True, "stores_quant_config": True}
        texts = {"packing": HQQ_PACKINGS[bits], "compute_dtype": _TORCH_TYPES[self.dtype]}
        texts["unpack_view_dtype"] = "torch.int32" if bits == 3 else "torch.uint8"
        notes: dict[str, Array] = {"shape": np.array(shape, np.int64)}
        notes |= {key: np.frombuffer(text.encode(), np.uint8) for key, text in texts.items()}
        for key, number in (self._hqq_parameters() | flags).items():
            notes[key] = np.array(number, np.uint8 if isinstance(number, bool) else np.int32)
        return notes

    def _hqq_parameters(self) -> dict[str, int]:
        sizes = {"nbits": FORMATS[self.name].bits, "group_size": self.span, "axis": 1}
        return sizes | {"channel_wise": True, "optimize": True, "round_zero": False, "view_as_float": False}
