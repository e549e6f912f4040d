"""How to get a file's rows back from the CPU's panels, as a table for cuda/unpanel.cu."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from puna.kernels.cpu.blocks import fields
from puna.kernels.cpu.readers import as_held, bit_order
from puna.kernels.formats import Format


def origins(format: Format, lanes: int) -> NDArray[np.int32]:
    """For each byte of a block in the file, the terms that it is made of. One lane is the file's own layout.

    A term is four numbers: where its byte is in the panel's block for lane 0; how much further for each lane;
    the right shift that puts it in place, from bit 8; and the mask of its bits.
    """
    held = as_held(format)
    order = (bit_order(held) if lanes > 1 else None) or range(8 * format.block_bytes)
    masks: list[dict[tuple[int, int, int], int]] = [defaultdict(int) for _ in range(format.block_bytes)]
    for offset, size in fields(held):
        for bit in range(8 * size):
            byte, place = divmod(order[8 * offset + bit], 8)
            masks[byte][offset * lanes + bit // 8, size, 8 + bit % 8 - place] |= 1 << place
    table = np.zeros((format.block_bytes, max(map(len, masks)), 4), np.int32)
    for terms, row in zip(masks, table, strict=True):
        row[: len(terms)] = [(*term, mask) for term, mask in terms.items()]
    return table
