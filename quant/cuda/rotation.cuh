// The rotation of quant/rotation.py. Half a warp holds a run of 64 columns, a quad to a lane, and the whole warp
// must call these together. The operations come in the CPU's order, so the bits are the CPU's.
#pragma once
#include "quads.cuh"

constexpr int RUN_COLUMNS = 64;
constexpr unsigned long long SIGNS = 0x2C9277B5E46D1A3Bull;

DEVICE void apply_signs(Quad& x) {
  unsigned signs = SIGNS >> threadIdx.x % 16 * 4;
  UNROLL for (int i = 0; i < 4; ++i) x[i] = __uint_as_float(__float_as_uint(x[i]) ^ signs >> i << 31);
}

// Times Sylvester's Hadamard matrix, over 8.
DEVICE void hadamard(Quad& x) {
  UNROLL for (int i = 0; i < 4; ++i) x[i] *= 0.125f;
  float a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
  x[0] = a + c, x[1] = b + d, x[2] = a - c, x[3] = b - d;
  UNROLL for (int step = 1; step < 16; step *= 2) {
    float sign = threadIdx.x & step ? -1.f : 1.f;
    UNROLL for (int i = 0; i < 4; ++i) x[i] = fmaf(sign, x[i], __shfl_xor_sync(ALL_LANES, x[i], step));
  }
}

// The quad at column `col` of a row of `k`. A last run that is not whole stays as it is.
DEVICE void rotate_quad(Quad& x, i64 col, i64 k, bool inverse) {
  Quad y = {x[0], x[1], x[2], x[3]};
  if (!inverse) apply_signs(y);
  hadamard(y);
  if (inverse) apply_signs(y);
  if ((col | (RUN_COLUMNS - 1)) < k) UNROLL for (int i = 0; i < 4; ++i) x[i] = y[i];
}

// A thread's quad, in a grid that covers rows of `k` columns in whole runs.
struct QuadOfGrid {
  i64 row, col;

  __device__ __forceinline__ QuadOfGrid(i64 k) {
    i64 quads = ceil_div(k, (i64)RUN_COLUMNS) * (RUN_COLUMNS / 4);
    row = thread_index() / quads;
    col = thread_index() % quads * 4;
  }
};
