"""What one launch of a matmul computes, and the macros that say so to its kernel."""

from enum import IntEnum
from typing import Literal, NamedTuple

from puna.kernels.cuda.device import Device, Program
from puna.kernels.cuda.units import table_defines, unit_columns, unit_type
from puna.kernels.formats import Format
from puna.kernels.rounding import ceil_div, round_up

Ending = Literal["STORE", "ADD", "GATE_PAIRS", "GATE_STORED"]
"""What happens to the product; matmul.cuh has the meanings."""

FEW_TOKENS = 8


class SliceForm(IntEnum):
    """Of activations, as in slice_layout.cuh."""

    NONE = 0
    INT8 = 1
    F16 = 2


class Finish(NamedTuple):
    """As much of an `Epilogue` as is compiled in."""

    activation: str = "IDENTITY"
    bias_step: int = 0
    """From one row's bias to the next one's; 0 if there is none."""
    scaled: bool = False
    capped: bool = False


class Routed(NamedTuple):
    """How a product is spread over experts."""

    experts: int
    used: int
    tile: int
    """The staged rows in a tile of MMQ, or 1 if each token goes through few_tokens.cu by itself."""

    def staged_rows(self, tokens: int) -> int:
        """Each expert may leave a tile all but empty."""
        pairs = tokens * self.used
        return (pairs + min(self.experts, pairs) * (self.tile - 1)) // self.tile * self.tile


class Product(NamedTuple):
    """One launch: parts that are all quantized or all float, times the same activations."""

    parts: tuple[tuple[Format, int], ...]
    """The format of each, and its strips of 16 rows."""
    columns: int
    tokens: int
    normalize: bool
    ending: Ending
    finish: Finish = Finish()
    routed: Routed | None = None
    """Then there is one part, whose strips are one expert's."""
    handed: bool = False
    """The kernel before has written the slices."""
    next_slices: SliceForm = SliceForm.NONE
    """If this one writes the next one's, that one's `slices_form`."""

    @property
    def quantized(self) -> bool:
        return self.parts[0][0].quantized

    @property
    def slices_form(self) -> SliceForm:
        return SliceForm.INT8 if self.quantized else SliceForm.F16

    @property
    def slice_strips(self) -> int:
        """That make 32 columns of the result."""
        return 4 if self.ending == "GATE_PAIRS" else 2

    @property
    def granule(self) -> int:
        """The strips that one block must have together: those of a slice, if it hands its result over."""
        return self.slice_strips if self.next_slices else 1

    @property
    def stage_blocks(self) -> int:
        """That share a token in slices.cuh. A norm needs the whole row in one."""
        return 1 if self.normalize else ceil_div(self.columns, 4096)

    @property
    def stacked(self) -> int:
        """How many experts' gate and up matrices few_tokens.cu takes as one."""
        return self.routed.used if self.routed and self.routed.tile == 1 and self.normalize else 1

    @property
    def side_by_side(self) -> int:
        """The same for down."""
        return self.routed.used if self.routed and self.routed.tile == 1 and not self.normalize else 1

    @property
    def segment(self) -> int:
        """The columns of x for each of those."""
        return (
            round_up(self.columns, unit_columns(self.parts[0][0])) if self.side_by_side > 1 else self.columns
        )

    @property
    def staged_rows(self) -> int:
        return self.routed.staged_rows(self.tokens) if self.routed else self.tokens

    def program(self, source: str, device: Device, tile: int, **defines: int | str) -> Program:
        return Program.of(
            source,
            device,
            UNITS=",".join(unit_type(format) for format, _ in self.parts),
            QUANTIZED_WEIGHTS=self.quantized,
            K=self.side_by_side * self.segment,
            SEGMENT=self.segment,
            FILLED=self.columns,
            NORMALIZE=self.normalize,
            ENDING=self.ending,
            TOKENS=tile,
            NEXT_SLICES=self.next_slices,
            EXPERTS=self.routed.experts if self.routed else 0,
            USED=self.routed.used if self.routed else 1,
            EXPERT_STRIPS=self.parts[0][1] if self.routed else 1,
            **{name.upper(): value for name, value in self.finish._asdict().items()},
            **table_defines(format for format, _ in self.parts),
            **defines,
        )

    def slices_bytes(self, tokens: int, columns: int) -> int:
        """Of activations staged as in slices.cuh."""
        return tokens * round_up(columns, 256) // 32 * (48 if self.quantized else 80)
