// Unpacking one lane's share of a 16 x 64 tile of weights of type CODE; layouts.py defines the order.
// Lane 4g + t holds rows g and g + 8, and of each half of k, the eight columns from 8t: four octets.
//
// Each type of code is decoded by its case in `octet_bytes`.
#pragma once
#include "product.cuh"
#include "scaling.cuh"
#include "widen.cuh"

#define TENSOR_CORES (DTYPE != 0)  // x is not F32

constexpr int BITS = bits_of(CODE);
constexpr bool SCALED = BITS <= 8;
constexpr int VECTORS = BITS / 4, HIGH_BITS = BITS % 4;  // a lane has vectors of 16 bytes, then a word for each high bit
constexpr int TILE_BYTES = PANEL * TILE_K * BITS / 8, TILE_CHUNKS = TILE_BYTES / 16;
constexpr int BYTE_BIAS = CODE == T4 ? 128 : SCALED ? 1 << (BITS - 1) % 8 : 0;  // what `octet_bytes` adds to a value

struct Tile {
  unsigned words[4 * VECTORS], high[2];
};

template <bool GLOBAL>
DEVICE Tile load_tile(const uint4* chunks) {
  int lane = threadIdx.x % 32;
  Tile tile;
  UNROLL for (int i = 0; i < VECTORS; ++i) {
    uint4 v = GLOBAL ? load_once(chunks + 32 * i + lane) : chunks[32 * i + lane];
    tile.words[4 * i] = v.x, tile.words[4 * i + 1] = v.y, tile.words[4 * i + 2] = v.z, tile.words[4 * i + 3] = v.w;
  }
  if constexpr (HIGH_BITS == 1) tile.high[0] = ((const unsigned*)(chunks + 32))[lane];
  if constexpr (HIGH_BITS == 2) {
    uint2 v = ((const uint2*)(chunks + 32))[lane];
    tile.high[0] = v.x, tile.high[1] = v.y;
  }
  return tile;
}

// The table's values, plus 128, for the four nibbles in the low half of `codes`. A byte permutation chooses among
// eight bytes, so each half of the table gives a candidate, and the top bit of a nibble picks one.
DEVICE unsigned look_up(const Packed& w, unsigned codes) {
  auto among = [&](i64 eight) { return __byte_perm((unsigned)eight ^ 0x80808080u, (unsigned)(eight >> 32) ^ 0x80808080u, codes & 0x7777); };
  return __byte_perm(among(w.table_low), among(w.table_high), mask_or(codes >> 1, 0x4444, 0x3210));
}

// Columns 4 * `quad` to 4 * `quad` + 3 of an octet, a byte each. A table's come as columns 0, 2, 1 and 3.
DEVICE unsigned octet_bytes(const Packed& w, const Tile& tile, int octet, int quad) {
  if constexpr (CODE == I8) {
    return tile.words[2 * octet + quad];
  } else if constexpr (CODE == T4) {
    return look_up(w, __byte_perm(tile.words[octet], 0, quad ? 0x4431 : 0x4420));
  } else {
    int bit = (2 * octet + quad) * HIGH_BITS;
    unsigned word = tile.high[bit / 8], high = bit % 8 < 4 ? word << (4 - bit % 8) : word >> (bit % 8 - 4);
    return mask_or(high, HIGH_BITS == 1 ? 0x10101010u : 0x30303030u, tile.words[octet] >> 4 * quad & 0x0F0F0F0Fu);
  }
}

constexpr __device__ int byte_of_column(int i) { return CODE == T4 ? i % 2 * 2 + i / 2 : i; }

// The lane's eight columns of one half of the tile, in row g + 8 * `row`.
DEVICE void weight_values(const Packed& w, const Tile& tile, int half, int row, float (&values)[8]) {
  int octet = 2 * half + row;
  const unsigned* words = tile.words + octet * VECTORS;
  UNROLL for (int i = 0; i < 8; ++i) {
    if constexpr (CODE == I4) values[i] = (float)((int)(words[0] >> (i % 2 * 16 + i / 2 * 4) & 15) - 8);
    else if constexpr (SCALED) values[i] = byte_to_float(octet_bytes(w, tile, octet, i / 4), byte_of_column(i % 4), BYTE_BIAS);
    else if constexpr (CODE == F32) values[i] = __uint_as_float(words[i]);
    else values[i] = widen(words[i / 2] >> i % 2 * 16, CODE);
  }
}

#if TENSOR_CORES

constexpr bool BFLOAT = DTYPE == BF16;

// The A fragments of the two mma that cover one half of the tile. Their B fragments are the lane's eight
// columns of x in order, since a dot product does not care how k is numbered.
DEVICE void weight_fragments(const Packed& w, const Tile& tile, int half, unsigned (&a)[2][4]) {
  UNROLL for (int row = 0; row < 2; ++row) {
    int octet = 2 * half + row;
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      unsigned& target = a[pair / 2][pair % 2 * 2 + row];
      if constexpr (CODE == I4) {
        target = nibbles_to_pair<BFLOAT>(tile.words[octet], pair);
      } else if constexpr (SCALED) {
        unsigned bytes = octet_bytes(w, tile, octet, pair / 2);
        target = pair % 2 ? bytes_to_pair<BFLOAT, byte_of_column(2), byte_of_column(3)>(bytes, BYTE_BIAS)
                          : bytes_to_pair<BFLOAT, byte_of_column(0), byte_of_column(1)>(bytes, BYTE_BIAS);
      } else {
        target = tile.words[octet * VECTORS + pair];
      }
    }
  }
}

DEVICE void multiply_half(float (&sums)[4], const unsigned (&a)[2][4], uint4 x) {
  mma<BFLOAT>(sums, a[0], x.x, x.y);
  mma<BFLOAT>(sums, a[1], x.z, x.w);
}

// The factors are those of rows g and g + 8.
DEVICE void add_scaled(float (&totals)[4], const float (&sums)[4], float upper, float lower) {
  UNROLL for (int i = 0; i < 4; ++i) totals[i] = fmaf(sums[i], i < 2 ? upper : lower, totals[i]);
}

#endif
