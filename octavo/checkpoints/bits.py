"""Codes of a few bits out of bytes, in a few passes over whole arrays. All is little-endian."""

import numpy as np

from octavo.core.arithmetic import ceil_div

# The 4-bit floats (E2M1) of the MX formats, doubled so that they are integers.
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """A byte for each field of 1, 2 or 4 bits in the bytes of the last axis.

    Every `run` bytes give their lowest fields, then their next lowest, and so on.
    """
    data = np.ascontiguousarray(data)
    per_byte = 8 // bits
    whole_run = np.dtype((np.void, run))  # copied as one item, which is many times faster than its bytes
    out = np.empty((data.size // run, per_byte), whole_run)
    for index in range(per_byte):
        field = data.reshape(data.size) >> (index * bits)
        field &= (1 << bits) - 1
        out[:, index] = field.view(whole_run)
    return out.view(np.uint8).reshape(*data.shape[:-1], data.shape[-1] * per_byte)


def stream(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes of each row, which follow each other from its lowest bit, across its words."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        pairs = data.astype(np.uint16)
        pairs |= pairs * 16
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    rows = len(data)
    octets = ceil_div(count, 8)  # eight codes fill `bits` bytes
    padded = np.zeros((rows, octets * bits), np.uint8)
    padded[:, : data.shape[1]] = data[:, : octets * bits]
    by_octet = padded.reshape(rows, octets, bits)
    out = np.empty((rows, octets, 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = by_octet[..., byte] >> shift
        if shift + bits > 8:
            code |= by_octet[..., byte + 1] << (8 - shift)
        out[..., index] = code & ((1 << bits) - 1)
    return out.reshape(rows, octets * 8)[:, :count]


def centred(codes: np.ndarray, bits: int) -> np.ndarray:
    """Unsigned codes, less half their range, as int8."""
    return (codes - np.uint8(1 << (bits - 1))).view(np.int8)


def mx_scales(exponents: np.ndarray) -> np.ndarray:
    """The powers of two that go with `FP4_DOUBLED`, in float32."""
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
