"""GGUF's tensor types. A row of a quantized one is whole blocks, each with its codes and their scales.

Each reader takes (rows, blocks, bytes in a block), and names the bytes of a block by their offsets. High bits
are put in place by multiplying, since NumPy shifts bytes left several times more slowly.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from octavo.checkpoints.bits import FP4_DOUBLED, centred, fields, mx_scales
from octavo.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from octavo.quant.format import Format
from octavo.quant.parts import Parts

RUN_ELEMENTS = 1 << 20  # unpacked at a time, so that the passes over them stay in the cache
NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(b: np.ndarray, offset: int) -> np.ndarray:
    return b[..., offset : offset + 2].view(FLOAT16)


def _q4_0(b: np.ndarray) -> Parts:
    return Parts(Format(4, 32, "float16"), centred(fields(b[..., 2:], 4, 16), 4), _half(b, 0))


def _q4_1(b: np.ndarray) -> Parts:
    format = Format(4, 32, "float16", "float16", unsigned=True)
    return Parts(format, fields(b[..., 4:], 4, 16), _half(b, 0), _half(b, 2))


def _five_bits(b: np.ndarray) -> np.ndarray:
    fifth = np.unpackbits(b[..., :4].ravel(), bitorder="little").reshape(*b.shape[:2], 32)
    return fields(b[..., 4:], 4, 16) | (fifth * 16)


def _q5_0(b: np.ndarray) -> Parts:
    return Parts(Format(5, 32, "float16"), centred(_five_bits(b[..., 2:]), 5), _half(b, 0))


def _q5_1(b: np.ndarray) -> Parts:
    format = Format(5, 32, "float16", "float16", unsigned=True)
    return Parts(format, _five_bits(b[..., 4:]), _half(b, 0), _half(b, 2))


def _q8_0(b: np.ndarray) -> Parts:
    return Parts(Format(8, 32, "float16"), b[..., 2:].view(np.int8), _half(b, 0))


def _q2_k(b: np.ndarray) -> Parts:
    format = Format(4, 16, "int8", "uint8", unsigned=True)
    scales = (b[..., :16] & 15).view(np.int8)
    return Parts(format, fields(b[..., 16:80], 2, 32), scales, b[..., :16] >> 4, _half(b, 80), -_half(b, 82))


def _q3_k(b: np.ndarray) -> Parts:
    codes = fields(b[..., 32:96], 2, 32) | (fields(b[..., :32], 1, 32) * 4)
    scales = fields(b[..., 96:104], 4, 8) | (fields(b[..., 104:108], 2, 4) * 16)
    return Parts(Format(4, 16, "int8"), centred(codes, 3), centred(scales, 6), block_scales=_half(b, 108))


def _with_minimums(b: np.ndarray, bits: int, codes: np.ndarray) -> Parts:
    """Q4_K and Q5_K begin alike: two halves, then eight scales and eight minimums of 6 bits in three words.

    The first four of each have a word to themselves. The spare bits of those top up the nibbles of the third.
    """
    words = b[..., 4:16].view(np.uint32)
    sixes = np.empty((2, *b.shape[:2], 2), np.uint32)
    for index in range(2):
        sixes[index, ..., 0] = words[..., index] & 0x3F3F3F3F
        sixes[index, ..., 1] = (words[..., 2] >> 4 * index & 0x0F0F0F0F) | (
            words[..., index] >> 2 & 0x30303030
        )
    format = Format(bits, 32, "int8", "uint8", unsigned=True)
    return Parts(format, codes, sixes[0].view(np.int8), sixes[1].view(np.uint8), _half(b, 0), -_half(b, 2))


def _q4_k(b: np.ndarray) -> Parts:
    return _with_minimums(b, 4, fields(b[..., 16:], 4, 32))


def _q5_k(b: np.ndarray) -> Parts:
    return _with_minimums(b, 5, fields(b[..., 48:], 4, 32) | (fields(b[..., 16:48], 1, 32) * 16))


def _q6_k(b: np.ndarray) -> Parts:
    codes = fields(b[..., :128], 4, 64) | (fields(b[..., 128:192], 2, 32) * 16)
    scales = b[..., 192:208].view(np.int8)
    return Parts(Format(6, 16, "int8"), centred(codes, 6), scales, block_scales=_half(b, 208))


def _iq4_nl(b: np.ndarray) -> Parts:
    return Parts(Format(4, 32, "float16", table=NONLINEAR), fields(b[..., 2:], 4, 16), _half(b, 0))


def _iq4_xs(b: np.ndarray) -> Parts:
    scales = centred(fields(b[..., 4:8], 4, 1) | (fields(b[..., 2:4], 2, 1) * 16), 6)
    format = Format(4, 32, "int8", table=NONLINEAR)
    return Parts(format, fields(b[..., 8:], 4, 16), scales, block_scales=_half(b, 0))


def _mxfp4(b: np.ndarray) -> Parts:
    format = Format(4, 32, "bfloat16", table=FP4_DOUBLED)
    return Parts(format, fields(b[..., 1:], 4, 16), mx_scales(b[..., :1]).astype(BFLOAT16))


class TensorType(NamedTuple):
    name: str
    block: int  # elements
    block_bytes: int
    reader: Callable[[np.ndarray], Parts] | None = None
    dtype: DType | None = None  # of a type that is not quantized

    def row_bytes(self, k: int) -> int:
        return k // self.block * self.block_bytes

    def parts(self, data: np.ndarray) -> Parts:
        """Of (rows, bytes in a row) uint8."""
        assert self.reader is not None
        rows = len(data)
        count = data.shape[1] // self.block_bytes
        blocked = self.reader(np.ascontiguousarray(data).reshape(rows, count, self.block_bytes))
        arrays = {"codes": blocked.codes, **blocked.planes}
        return blocked._replace(**{name: a.reshape(rows, count * a.shape[2]) for name, a in arrays.items()})


TYPES = {
    0: TensorType("F32", 1, 4, dtype=FLOAT32),
    1: TensorType("F16", 1, 2, dtype=FLOAT16),
    30: TensorType("BF16", 1, 2, dtype=BFLOAT16),
    2: TensorType("Q4_0", 32, 18, _q4_0),
    3: TensorType("Q4_1", 32, 20, _q4_1),
    6: TensorType("Q5_0", 32, 22, _q5_0),
    7: TensorType("Q5_1", 32, 24, _q5_1),
    8: TensorType("Q8_0", 32, 34, _q8_0),
    10: TensorType("Q2_K", 256, 84, _q2_k),
    11: TensorType("Q3_K", 256, 110, _q3_k),
    12: TensorType("Q4_K", 256, 144, _q4_k),
    13: TensorType("Q5_K", 256, 176, _q5_k),
    14: TensorType("Q6_K", 256, 210, _q6_k),
    20: TensorType("IQ4_NL", 32, 18, _iq4_nl),
    23: TensorType("IQ4_XS", 256, 136, _iq4_xs),
    39: TensorType("MXFP4", 32, 17, _mxfp4),
}
QUANTIZED_TYPES = {kind.name: kind for kind in TYPES.values() if kind.reader is not None}
# Known only so that they can be refused by name.
OTHER_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
