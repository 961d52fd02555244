"""Each maker's tensors for one weight, under the maker's own names. octavo/formats.py gives the shapes."""

import numpy as np

from octavo.checkpoints.bits import FP4_DOUBLED, mx_scales, stream
from octavo.checkpoints.packed.packing import EXACT_FLOATS, INDICES, WORDS, Packing, Scaling, Sliceable
from octavo.core import checks
from octavo.core.arithmetic import ceil_div
from octavo.core.dtypes import BFLOAT16, INT8
from octavo.quant.format import count_groups

UINT8 = np.dtype(np.uint8)
GPTQ_BITS = (2, 3, 4, 8)
GPTQ_FORMATS = ("gptq", "gptq_v2")
MLX_BITS = (2, 3, 4, 5, 6, 8)
MLX_MODES = ("affine", "mxfp4")
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the output that each nibble of a word holds, from the lowest


def _group_size(op: str, value: object) -> int | None:
    """-1, as the makers spell it, is a whole row too."""
    return None if value is None or value == -1 else checks.integer(op, "group_size", value, 1)


class Gptq(Packing):
    """The first format, "gptq", stores each zero less 1, and programs disagree on how to store a zero of 0.

    `borrows` says that the 1 was taken from the whole word, as GPTQModel does.
    """

    def __init__(
        self,
        op: str,
        qweight: Sliceable,
        qzeros: Sliceable,
        scales: Sliceable,
        g_idx: Sliceable | None,
        *,
        bits: int,
        group_size: int | None,
        checkpoint_format: str,
        borrows: bool = False,
    ) -> None:
        super().__init__(op)
        self.bits = checks.one_of(op, "bits", bits, GPTQ_BITS)
        self.group_size = _group_size(op, group_size)
        words, n = self.check("qweight", qweight, WORDS)
        k = words * 32 // self.bits
        if g_idx is not None:
            is_padded = len(g_idx.shape) == 1 and self.words(g_idx.shape[0]) == words
            (k,) = self.check("g_idx", g_idx, INDICES, g_idx.shape if is_padded else (k,))
        groups = count_groups(k, self.group_size)
        self.check("scales", scales, EXACT_FLOATS, (groups, n))
        self.check("qzeros", qzeros, WORDS, (groups, self.words(n)))
        self.shape = (n, k)
        self._arrays = (qweight, qzeros, scales, g_idx)
        self._is_less_1 = checks.one_of(op, "checkpoint_format", checkpoint_format, GPTQ_FORMATS) == "gptq"
        self._borrows = borrows and 32 % self.bits == 0

    def codes(self, rows: range) -> np.ndarray:
        return stream(self._arrays[0][:, rows.start : rows.stop].T, self.bits, self.shape[1])

    def scaling(self) -> Scaling:
        _, qzeros, scales, g_idx = self._arrays
        words = qzeros[:].view(np.uint32)
        all_ones = (1 << self.bits) - 1
        if self._is_less_1 and self._borrows:
            words = words + np.uint32(0xFFFFFFFF // all_ones)
        zeros = stream(words, self.bits, self.shape[0]).T
        if self._is_less_1 and not self._borrows:
            if (zeros == all_ones).any():
                raise ValueError(
                    f"{self.op}: qzeros has a zero point that wrapped round, on which programs disagree in "
                    "the format gptq; save the model as gptq_v2 with the one that made it"
                )
            zeros = zeros + 1
        return Scaling(scales[:].T, zeros, groups=None if g_idx is None else g_idx[:])


class Awq(Packing):
    """The "gemm" layout, in which a word holds eight outputs of one input."""

    bits = 4

    def __init__(
        self, op: str, qweight: Sliceable, qzeros: Sliceable, scales: Sliceable, *, group_size: int | None
    ):
        super().__init__(op)
        self.group_size = _group_size(op, group_size)
        k, words = self.check("qweight", qweight, WORDS)
        groups = count_groups(k, self.group_size)
        self.shape = (words * 8, k)
        self.check("scales", scales, EXACT_FLOATS, (groups, words * 8))
        self.check("qzeros", qzeros, WORDS, (groups, words))
        self._arrays = (qweight, qzeros, scales)

    def codes(self, rows: range) -> np.ndarray:
        first, skipped = divmod(rows.start, 8)
        return self._unpack(self._arrays[0][:, first : ceil_div(rows.stop, 8)])[skipped : skipped + len(rows)]

    def scaling(self) -> Scaling:
        _, qzeros, scales = self._arrays
        return Scaling(scales[:].T, self._unpack(qzeros[:]))

    @staticmethod
    def _unpack(words: np.ndarray) -> np.ndarray:
        """(n, k) from (k, n / 8)."""
        words = np.ascontiguousarray(words.T)
        codes = np.empty((8 * len(words), words.shape[1]), np.uint8)
        for nibble, output in enumerate(AWQ_ORDER):
            codes[output::8] = (words >> 4 * nibble).astype(np.uint8) & 15
        return codes


class CompressedTensors(Packing):
    """The "pack-quantized" format. Its signed codes and zero points are stored plus half their range."""

    def __init__(
        self,
        op: str,
        weight_packed: Sliceable,
        weight_scale: Sliceable,
        weight_zero_point: Sliceable | None,
        weight_g_idx: Sliceable | None,
        *,
        shape: tuple[int, int],
        bits: int,
        group_size: int | None,
    ) -> None:
        super().__init__(op)
        self.bits = checks.integer(op, "num_bits", bits, 1, 8)
        self.group_size = _group_size(op, group_size)
        self.shape = n, k = shape
        groups = count_groups(k, self.group_size)
        self.check("weight_packed", weight_packed, WORDS, (n, self.words(k)))
        alone = [(1,)] * (groups == 1)  # one for the whole tensor
        self.check("weight_scale", weight_scale, EXACT_FLOATS, (n, groups), *alone)
        if weight_zero_point is not None and weight_zero_point.dtype == INT8:
            self.check("weight_zero_point", weight_zero_point, [INT8], (n, groups), *alone)
        elif weight_zero_point is not None:
            self.check("weight_zero_point", weight_zero_point, WORDS, (self.words(n), groups))
        if weight_g_idx is not None:
            self.check("weight_g_idx", weight_g_idx, INDICES, (k,))
        self._arrays = (weight_packed, weight_scale, weight_zero_point, weight_g_idx)

    def codes(self, rows: range) -> np.ndarray:
        return stream(self._arrays[0][rows.start : rows.stop], self.bits, self.shape[1])

    def scaling(self) -> Scaling:
        _, scales, points, g_idx = self._arrays
        n, k = self.shape
        shape = (n, count_groups(k, self.group_size))
        zeros = None
        if points is not None and points.dtype == INT8:
            zeros = np.broadcast_to(points[:].astype(np.float16) + (1 << (self.bits - 1)), shape)
        elif points is not None:
            zeros = stream(points[:].T, self.bits, n).T
        groups = None if g_idx is None else g_idx[:]
        is_set = groups is not None and (groups != -1).any()
        return Scaling(np.broadcast_to(scales[:], shape), zeros, groups=groups if is_set else None)


class Mlx(Packing):
    def __init__(
        self,
        op: str,
        weight: Sliceable,
        scales: Sliceable,
        biases: Sliceable | None,
        *,
        bits: int,
        group_size: int,
        mode: str,
    ) -> None:
        super().__init__(op)
        is_affine = checks.one_of(op, "mode", mode, MLX_MODES) == "affine"
        self.bits = checks.one_of(op, "bits", bits, MLX_BITS if is_affine else (4,))
        self.group_size = checks.integer(op, "group_size", group_size, 1)
        n, words = self.check("weight", weight, WORDS)
        k = words * 32 // self.bits
        self.shape = (n, k)
        shape = (n, count_groups(k, self.group_size))
        self.check("scales", scales, EXACT_FLOATS if is_affine else [UINT8], shape)
        if is_affine != (biases is not None):
            raise ValueError(f"{op}: mode {mode} {'needs' if is_affine else 'has no'} biases")
        if biases is not None:
            self.check("biases", biases, EXACT_FLOATS, shape)
        self._arrays = (weight, scales, biases)

    def codes(self, rows: range) -> np.ndarray:
        return stream(self._arrays[0][rows.start : rows.stop], self.bits, self.shape[1])

    def scaling(self) -> Scaling:
        _, scales, biases = self._arrays
        if biases is None:
            return Scaling(mx_scales(scales[:]).astype(BFLOAT16), table=FP4_DOUBLED)
        return Scaling(scales[:], offsets=biases[:])


class MatMulNBits(Packing):
    def __init__(
        self,
        op: str,
        B: np.ndarray,
        scales: np.ndarray,
        zero_points: np.ndarray | None,
        *,
        shape: tuple[int, int],
        bits: int,
        block_size: int,
    ) -> None:
        super().__init__(op)
        self.bits = checks.one_of(op, "bits", bits, (8, 4, 2))
        self.group_size = checks.integer(op, "block_size", block_size, 16)
        if self.group_size.bit_count() != 1:
            raise ValueError(f"{op}: block_size must be a power of two; got {block_size}")
        self.shape = n, k = shape
        blocks = ceil_div(k, self.group_size)
        size = self.group_size * self.bits // 8
        self.check("B", B, [UINT8], (n, blocks, size))
        self.check("scales", scales, EXACT_FLOATS, (n, blocks), (n * blocks,))
        zeros = None
        if zero_points is not None:
            is_packed = zero_points.dtype == UINT8  # and then each row is padded to a byte
            width = ceil_div(blocks * self.bits, 8) if is_packed else blocks
            self.check("zero_points", zero_points, [UINT8, *EXACT_FLOATS], (n, width), (n * width,))
            zeros = zero_points.reshape(n, width)
            zeros = stream(zeros, self.bits, blocks) if is_packed else zeros
        self._data = B.reshape(n, blocks * size)
        self._scaling = Scaling(scales.reshape(n, blocks), zeros)

    def codes(self, rows: range) -> np.ndarray:
        return stream(self._data[rows.start : rows.stop], self.bits, self.shape[1])

    def scaling(self) -> Scaling:
        return self._scaling
