// Integer codes to 16-bit floats in registers, exactly, without a conversion instruction: a code is placed in
// the mantissa of a power of two whose unit in the last place is 1, which is then subtracted.
#pragma once
#include "common.cuh"

// Byte `index` of a word of codes stored as q + `bias`.
DEVICE float byte_to_float(unsigned word, int index, int bias = 128) {
  return __uint_as_float(__byte_perm(word, 0x4B000000u, 0x7440 + index)) - (8388608.f + bias);
}

#if __CUDA_ARCH__ >= 800

// Bytes LOW and HIGH of such a word.
template <bool BFLOAT, int LOW, int HIGH>
DEVICE unsigned bytes_to_pair(unsigned word, int bias = 128) {
  if constexpr (BFLOAT)  // 7 bits of mantissa cannot hold a byte, so go through float32 and keep the top halves
    return __byte_perm(__float_as_uint(byte_to_float(word, LOW, bias)), __float_as_uint(byte_to_float(word, HIGH, bias)), 0x7632);
  else
    return add_pairs<false>(__byte_perm(word, 0x64646464u, 0x4040 + LOW + (HIGH << 8)), (0xE400u + bias) * 0x10001u);  // -1024 - bias
}

// Nibbles `index` and `index` + 4 of a word of codes stored as q + 8.
template <bool BFLOAT>
DEVICE unsigned nibbles_to_pair(unsigned word, int index) {
  if (!BFLOAT && index % 2)  // float16 has room for an odd nibble where it lies, as 16 times its value: no shift
    return multiply_add_pairs(mask_or(word >> 4 * (index - 1), 0x00F000F0u, 0x64006400u), 0x2C002C00u, 0xD480D480u);  // 1/16, -72
  unsigned placed = mask_or(word >> 4 * index, 0x000F000Fu, BFLOAT ? 0x43004300u : 0x64006400u);  // 128, 1024
  return add_pairs<BFLOAT>(placed, BFLOAT ? 0xC308C308u : 0xE408E408u);                            // -136, -1032
}

#endif
