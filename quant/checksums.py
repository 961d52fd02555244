"""The checksums of a weight file: a CRC-32 for each block of a tensor's rows.

A rank that reads only some rows of a tensor checks only the blocks that hold them.
"""

import zlib
from math import prod

import numpy as np

from octavo.core.arithmetic import ceil_div

BLOCK_BYTES = 1 << 20  # part of the format


def block_rows(shape: tuple[int, ...], itemsize: int) -> int:
    """The rows in a block: as many as fit in BLOCK_BYTES, and at least one."""
    return max(BLOCK_BYTES // max(prod(shape[1:]) * itemsize, 1), 1)


def of_blocks(array: np.ndarray) -> list[int]:
    """The checksum of each block of a contiguous array. A scalar is one row; an empty array has no block."""
    if not array.size:
        return []
    rows = np.atleast_1d(array)
    step = block_rows(rows.shape, rows.itemsize)
    blocks = (rows[index * step : (index + 1) * step] for index in range(ceil_div(len(rows), step)))
    return [zlib.crc32(block.reshape(-1).view(np.uint8).data) for block in blocks]
