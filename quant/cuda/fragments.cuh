// Unpacking one lane's share of a 16 x 64 tile of weights of type CODE; layouts.py defines the order.
// Lane 4g + t holds rows g and g + 8, and of each half of k, the eight columns from 8t.
#pragma once
#include "product.cuh"
#include "widen.cuh"

#define TENSOR_CORES (DTYPE != 0)  // x is not F32

constexpr int VECTORS = CODE == I4 ? 1 : CODE == I8 ? 2 : CODE == F32 ? 8 : 4;  // of 16 bytes, for a lane
constexpr int TILE_BYTES = VECTORS * 32 * 16;

struct Tile {
  unsigned words[4 * VECTORS];

  __device__ __forceinline__ void set(int vector, uint4 v) {
    words[4 * vector] = v.x, words[4 * vector + 1] = v.y, words[4 * vector + 2] = v.z, words[4 * vector + 3] = v.w;
  }
};

// Column i of the lane's eight, in row g + 8 * `row`.
DEVICE float weight_value(const Tile& tile, int half, int row, int i) {
  const unsigned* octet = tile.words + (2 * half + row) * VECTORS;
  if constexpr (CODE == I4) return (float)((int)(octet[0] >> (i % 2 * 16 + i / 2 * 4) & 15) - 8);
  else if constexpr (CODE == I8) return byte_to_float(octet[i / 4], i % 4);
  else if constexpr (CODE == F32) return __uint_as_float(octet[i]);
  else return widen(octet[i / 2] >> i % 2 * 16, CODE);
}

#if TENSOR_CORES

constexpr bool BFLOAT = DTYPE == BF16;

// The A fragments of the two mma that cover one half of the tile. Their B fragments are the lane's eight
// columns of x in order, since a dot product does not care how k is numbered.
DEVICE void weight_fragments(const Tile& tile, int half, unsigned (&a)[2][4]) {
  UNROLL for (int row = 0; row < 2; ++row) {
    const unsigned* octet = tile.words + (2 * half + row) * VECTORS;
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      unsigned& target = a[pair / 2][pair % 2 * 2 + row];
      if constexpr (CODE == I4) target = nibbles_to_pair<BFLOAT>(octet[0], pair);
      else if constexpr (CODE == I8)
        target = pair % 2 ? bytes_to_pair<BFLOAT, 2, 3>(octet[pair / 2]) : bytes_to_pair<BFLOAT, 0, 1>(octet[pair / 2]);
      else target = octet[pair];
    }
  }
}

DEVICE void multiply_half(float (&sums)[4], const unsigned (&a)[2][4], uint4 x) {
  mma<BFLOAT>(sums, a[0], x.x, x.y);
  mma<BFLOAT>(sums, a[1], x.z, x.w);
}

// `scales` are those of rows g and g + 8.
DEVICE void add_scaled(float (&totals)[4], const float (&sums)[4], const float (&scales)[2]) {
  UNROLL for (int i = 0; i < 4; ++i) totals[i] = fmaf(sums[i], scales[i / 2], totals[i]);
}

#endif
