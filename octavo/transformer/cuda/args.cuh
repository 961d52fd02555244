// The norm's record of transformer/args.py, and a reduction across a block.
#pragma once
#include "common.cuh"

enum Kind { COPY, RMS, LAYER };

struct NormArgs {
  Matrix x, out, weight, bias, residual;
  int* picks;
  i64 rows, sections, width, kind;
  alignas(8) float eps;
};

// Every thread gets the combination, in warp order, of a value that each warp has already reduced.
template <typename T, typename Combine>
DEVICE T across_warps(T value, Combine combine) {
  static_assert(THREADS / 32 * sizeof(T) <= SHARED_BYTES);
  T* shared = (T*)shared_memory();
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = value;
  __syncthreads();
  value = shared[0];
  UNROLL for (int warp = 1; warp < THREADS / 32; ++warp) value = combine(value, shared[warp]);
  return value;
}
