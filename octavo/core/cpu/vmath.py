"""Elementary functions and rounding on float32 tiles. All keep NaN, and none calls the C library."""

from numba import float32, int32

from octavo.core.cpu.jit import inline
from octavo.core.cpu.simd import Tile, astype, fma, maximum, minimum, view, where

LOG2_E = 1.4426950408889634
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits of the mantissa
MAGNITUDE = 0x7FFFFFFF
INFINITY_BITS = 0x7F800000


@inline
def magnitude_bits(x: Tile) -> Tile:
    """|x| as int32, which orders as the floats do and ranks NaN above infinity."""
    return view(x, int32) & MAGNITUDE


@inline
def absolute(x: Tile) -> Tile:
    return view(magnitude_bits(x), float32)


@inline
def nearest_even(x: Tile) -> Tile:
    """The nearest int32, for |x| < 2**22."""
    return view(x + ROUNDER, int32) - 0x4B400000


@inline
def nearest_away(x: Tile) -> Tile:
    """The nearest int32, with ties away from zero: add the largest float below a half, and truncate."""
    return astype(x + view(view(x, int32) & ~MAGNITUDE | 0x3EFFFFFF, float32), int32)


@inline
def exp(x: Tile) -> Tile:
    """e**x for x <= 88, within 2e-7 + 6e-8 |x| relative; exactly 1 at 0, and 0 below -88."""
    t = maximum(x * LOG2_E, -127.0)
    biased = t + (ROUNDER + 127)
    f = t - (biased - (ROUNDER + 127))
    p = fma(f, 0.00132647423, 0.00967151798)  # minimax for 2**f on [-1/2, 1/2]
    p = fma(fma(fma(fma(p, f, 0.0555073376), f, 0.24022242), f, 0.693146978), f, 1.0)
    return p * view(view(biased, int32) << 23, float32)


@inline
def sigmoid(x: Tile) -> Tile:
    decay = exp(0.0 - absolute(x))
    return where(x < 0.0, decay, 1.0) / (decay + 1.0)


@inline
def tanh(x: Tile) -> Tile:
    square = minimum(x * x, 1.0)
    series = fma(fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3), square, 1.0)
    return where(square < 1 / 16, x * series, fma(sigmoid(x + x), 2.0, -1.0))


@inline
def normal_cdf(x: Tile) -> Tile:
    """(1 + erf(x / sqrt 2)) / 2, accurate relative to its value in the lower tail too."""
    t = 1.0 / fma(absolute(x), 0.5**1.5, 1.0)
    p = fma(fma(t, -0.0587502802, 0.283012384), t, -0.483945876)  # minimax for erfc(z) exp(z**2) / t
    p = fma(fma(fma(p, t, 0.274319736), t, -0.0240241756), t, 0.201576165)
    p = fma(fma(fma(p, t, 0.243387489), t, 0.282335812), t, 0.282088704)
    tail = p * t * exp(x * x * -0.5) * 0.5
    return where(x < 0.0, tail, 1.0 - tail)
