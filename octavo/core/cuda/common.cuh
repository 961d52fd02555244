// What every kernel shares: argument records, access to any dtype, and reductions with a fixed order.
//
// Kernels are built with --fmad=false, so arithmetic rounds as written and only fmaf fuses. Grids have one
// dimension, since the others stop at 65535, and offsets into global memory are 64-bit.
#pragma once
#include "ptx.cuh"

using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;

#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define INFINITE __uint_as_float(0x7F800000u)
#define NOT_A_NUMBER __uint_as_float(0x7FC00000u)

constexpr unsigned ALL_LANES = 0xFFFFFFFFu;
constexpr float LOG2_E = 1.4426950408889634f;

enum Code { F32, F16, BF16, F64, I8, I4, BOOL, U8, I5, I6, T4 };

struct Matrix {
  u8* data;
  i64 dtype, row_stride, col_stride;
};

struct Heads {
  u8* data;
  i64 dtype, batch_stride, token_stride, head_stride, dim_stride;
};

template <typename T>
DEVICE T lesser(T a, T b) { return b < a ? b : a; }

template <typename T>
DEVICE T greater(T a, T b) { return b > a ? b : a; }

// A choice that the compiler does not turn into a branch around the loads that feed it.
DEVICE float choose(bool first, float a, float b) {
  unsigned mask = -(unsigned)first;
  return __uint_as_float(mask_or(__float_as_uint(a), mask, __float_as_uint(b) & ~mask));
}

DEVICE i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }

template <typename T>
DEVICE T ceil_div(T size, T unit) { return (size + unit - 1) / unit; }

// The first line of a kernel that starts early and has nothing to do before the previous one has ended.
DEVICE void follow_previous_kernel() {
  let_next_kernel_start();
  wait_for_previous_kernel();
}

// Whether this block is the last of `blocks` to get here, and so can `load_fresh` all that they wrote before.
// The counter starts at zero, and is zero again afterwards.
DEVICE bool arrives_last(int* counter, int blocks) {
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && count_around(counter, blocks - 1) == blocks - 1);
}

DEVICE int item_size(int dtype) { return dtype == F32 ? 4 : dtype == F64 ? 8 : dtype <= BF16 ? 2 : 1; }

DEVICE float widen(u16 bits, int dtype) {
  return dtype == F16 ? half_to_float(bits) : __uint_as_float((unsigned)bits << 16);
}

// To F16 or BF16, rounded to nearest even.
DEVICE u16 narrow(float value, int dtype) {
  if (dtype == F16) return float_to_half(value);
  unsigned bits = __float_as_uint(value);
  return (value != value ? bits | 0x400000u : bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}

DEVICE float load_float(const u8* at, int dtype) {
  if (dtype == F32) return *(const float*)at;
  if (dtype <= BF16) return widen(*(const u16*)at, dtype);
  return dtype == F64 ? (float)*(const double*)at : (float)*(const signed char*)at;
}

DEVICE void store_float(u8* at, int dtype, float value) {
  if (dtype == F32) *(float*)at = value;
  else if (dtype <= BF16) *(u16*)at = narrow(value, dtype);
  else if (dtype == F64) *(double*)at = value;
  else *(signed char*)at = (signed char)(int)value;
}

DEVICE u8* element_at(const Matrix& m, i64 row, i64 col) { return m.data + row * m.row_stride + col * m.col_stride; }

DEVICE float load(const Matrix& m, i64 row, i64 col) { return load_float(element_at(m, row, col), m.dtype); }

// N elements, the i-th at `address(i)`. The dtype is decided once, so that all the loads are in flight together.
template <int N, typename Address>
DEVICE void load_floats(float (&values)[N], int dtype, Address address) {
  auto as = [&](int known) { UNROLL for (int i = 0; i < N; ++i) values[i] = load_float(address(i), known); };
  if (dtype == F32) as(F32);
  else if (dtype == F16) as(F16);
  else if (dtype == BF16) as(BF16);
  else as(F64);
}

DEVICE void store(const Matrix& m, i64 row, i64 col, float value) { store_float(element_at(m, row, col), m.dtype, value); }

// |x| as an integer, which orders as the floats do and ranks NaN above infinity.
DEVICE int magnitude_bits(float x) { return __float_as_uint(x) & 0x7FFFFFFFu; }

// Over each run of WIDTH lanes, by halving; every lane gets the result.
template <int WIDTH = 32, typename T>
DEVICE T lanes_sum(T value) {
  UNROLL for (int step = WIDTH / 2; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// The sum of the values of this lane and those below it.
template <typename T>
DEVICE T lanes_running_sum(T value) {
  int lane = threadIdx.x % 32;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    T below = __shfl_sync(ALL_LANES, value, (lane - step) & 31);
    if (lane >= step) value += below;
  }
  return value;
}

template <int WIDTH = 32, typename T>
DEVICE T lanes_max(T value) {
  UNROLL for (int step = WIDTH / 2; step; step /= 2) value = greater(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}
