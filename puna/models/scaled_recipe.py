"""How a matrix is quantized to FP8, INT8 or HQQ, and the tensors and settings that transformers expects."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from puna.kernels.formats import FORMATS
from puna.kernels.quantizing.arrays import Array
from puna.kernels.quantizing.hqq import Hqq, layout, quantize_hqq
from puna.kernels.quantizing.scaling import Scaled, quantize_dynamic, quantize_fp8
from puna.models.safetensors_file import (
    Entry,
)
from puna.models.scaled_checkpoint import HQQ_PACKINGS

_TORCH_TYPES = {"F32": "torch.float32", "F16": "torch.float16", "BF16": "torch.bfloat16"}


@dataclass(frozen=True)
class Recipe:
    name: str
    span: int
    """The side of FP8's blocks, or the size of HQQ's groups."""
    dtype: str = "F16"
    """Of HQQ's scales and zeros."""

    def quantize(self, x: Array) -> Scaled | Hqq:
        if self.name == "FP8":
            return quantize_fp8(x, (self.span, self.span))
        if self.name == "INT8":
            return quantize_dynamic(x, "int8", "token")
        return quantize_hqq(x, FORMATS[self.name].bits, self.span, dtype=self.dtype)

    def entries(self, name: str, shape: tuple[int, ...]) -> dict[str, Entry]:
        """What a matrix becomes in a file, in the order of the arrays that `quantize` gives."""
        *stack, rows, columns = shape
        if self.name == "FP8":
            grid = (*stack, rows // self.span, columns // self.span)
            return {name: Entry("F8_E4M3", shape), f"{name}_scale_inv": Entry("F32", grid)}
        if self.name == "INT8":
            return {name: Entry("I8", shape), f"{name}_scale": Entry("F32", (rows, 1))}
        layer, shapes = name.removesuffix(".weight"), layout(shape, FORMATS[self.name].bits, self.span, 1)
        packed = Entry("U8" if shapes.cell is np.uint8 else "I32", shapes.packed)
        return {f"{layer}.W_q": packed} | {
            f"{layer}.{key}": Entry(self.dtype, shapes.scale) for key in ("scale", "zero")
        }

    def notes(self, name: str, shape: tuple[int, ...]) -> dict[str, Array]:
        """The settings that HQQ stores with each layer."""
        if not self.name.startswith("HQQ"):
            return {}
        bits = FORMATS[self.name].bits
        flags = {"quant_scale": False, "quant_zero": False, "offload_meta": False}
        flags |= {"encoded_state_dict": True, "stores_quant_config": True}
        texts = {"packing": HQQ_PACKINGS[bits], "compute_dtype": _TORCH_TYPES[self.dtype]}
        texts["unpack_view_dtype"] = "torch.int32" if bits == 3 else "torch.uint8"
        arrays: dict[str, Array] = {"shape": np.array(shape, np.int64)}
        arrays |= {key: np.frombuffer(text.encode(), np.uint8) for key, text in texts.items()}
        for key, number in (self._hqq_parameters() | flags).items():
            arrays[key] = np.array(number, np.uint8 if isinstance(number, bool) else np.int32)
        return {f"{name.removesuffix('.weight')}.{key}": array for key, array in arrays.items()}

    def settings(self, skipped: list[str]) -> dict[str, Any]:
        """The quantization_config. `skipped` are the modules that keep their floats."""
        if self.name == "FP8":
            scheme = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [self.span] * 2}
            return {"quant_method": "fp8", **scheme, "modules_to_not_convert": skipped}
        if self.name == "INT8":
            weights = {
                "num_bits": 8,
                "type": "int",
                "symmetric": True,
                "strategy": "channel",
                "dynamic": False,
            }
            return {
                "quant_method": "compressed-tensors",
                "format": "int-quantized",
                "quantization_status": "compressed",
                "config_groups": {
                    "group_0": {"targets": ["Linear"], "weights": weights, "format": "int-quantized"}
                },
                "ignore": skipped,
            }
        unused = {"scale_quant_params": None, "zero_quant_params": None, "offload_meta": False}
        inner = {"weight_quant_params": self._hqq_parameters(), **unused}
        return {"quant_method": "hqq", "quant_config": inner, "skip_modules": skipped}

    def _hqq_parameters(self) -> dict[str, int]:
        sizes = {"nbits": FORMATS[self.name].bits, "group_size": self.span, "axis": 1}
        return sizes | {"channel_wise": True, "optimize": True, "round_zero": False, "view_as_float": False}
