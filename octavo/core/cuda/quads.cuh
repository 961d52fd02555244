// Moving four adjacent elements of float32, float16 or bfloat16 in one instruction. Addresses are aligned to four.
#pragma once
#include "common.cuh"

using Quad = float[4];

DEVICE void load_quad(Quad& quad, const u8* at, int dtype) {
  if (dtype == F32) {
    float4 v = *(const float4*)at;
    quad[0] = v.x, quad[1] = v.y, quad[2] = v.z, quad[3] = v.w;
  } else {
    uint2 v = *(const uint2*)at;
    UNROLL for (int i = 0; i < 4; ++i) quad[i] = widen((i < 2 ? v.x : v.y) >> i % 2 * 16, dtype);
  }
}

// N quads, the i-th at `address(i)`. The dtype is decided once, so that all the loads are in flight together.
template <int N, typename Address>
DEVICE void load_quads(Quad (&quads)[N], int dtype, Address address) {
  auto as = [&](int known) { UNROLL for (int i = 0; i < N; ++i) load_quad(quads[i], address(i), known); };
  if (dtype == F32) as(F32);
  else if (dtype == F16) as(F16);
  else as(BF16);
}

DEVICE unsigned narrow_pair(float low, float high, int dtype) {
#if __CUDA_ARCH__ >= 800
  return dtype == BF16 ? pack_pair<true>(low, high) : pack_pair<false>(low, high);
#else
  return narrow(low, dtype) | (unsigned)narrow(high, dtype) << 16;
#endif
}

DEVICE void store_quad(u8* at, int dtype, const Quad& quad) {
  if (dtype == F32) *(float4*)at = float4{quad[0], quad[1], quad[2], quad[3]};
  else *(uint2*)at = uint2{narrow_pair(quad[0], quad[1], dtype), narrow_pair(quad[2], quad[3], dtype)};
}

// Whether every row of a matrix can be moved in quads.
DEVICE bool moves_in_quads(const Matrix& m) {
  int size = item_size(m.dtype);
  return !m.data || (m.dtype <= BF16 && m.col_stride == size && (((i64)m.data | m.row_stride) & (4 * size - 1)) == 0);
}
