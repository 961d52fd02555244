// Stands in for core/cuda/ptx.cuh and for CUDA's built-ins, so that g++ can compile the kernels unchanged.
#pragma once
#include <math.h>
#include <stddef.h>
#include <string.h>

#include <type_traits>

#include "machine.h"

#define DEVICE static inline
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

#define threadIdx machine::thread_id
#define blockIdx machine::block_id
#define blockDim machine::block_size
#define gridDim machine::grid_size

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

template <typename To, typename From>
DEVICE To reinterpret(From value) { return __builtin_bit_cast(To, value); }

DEVICE float __uint_as_float(unsigned bits) { return reinterpret<float>(bits); }
DEVICE unsigned __float_as_uint(float value) { return reinterpret<unsigned>(value); }
DEVICE float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f && fabsf(a) < HUGE_VALF ? 0.f : a / b; }
DEVICE double rsqrt(double x) { return 1 / sqrt(x); }
DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
DEVICE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
DEVICE void __syncthreads() { machine::barrier(false); }
DEVICE bool __syncthreads_or(bool vote) { return machine::barrier(vote); }
DEVICE void __syncwarp() { machine::warp_barrier(); }

DEVICE unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

template <typename T>
DEVICE T __shfl_sync(unsigned mask, T value, int lane) {
  if constexpr (sizeof(T) == 8) return reinterpret<T>(machine::shuffle(mask, reinterpret<unsigned long long>(value), lane));
  else return reinterpret<T>((unsigned)machine::shuffle(mask, reinterpret<unsigned>(value), lane));
}

template <typename T>
DEVICE T __shfl_xor_sync(unsigned mask, T value, int bits) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits); }

DEVICE bool __any_sync(unsigned mask, bool vote) {
  unsigned any = vote;
  for (int bits = 16; bits; bits /= 2) any |= __shfl_xor_sync(mask, any, bits);
  return any;
}

template <typename T>
DEVICE void atomicOr(T* at, T value) { *at |= value; }
template <typename T>
__attribute__((no_sanitize_address, noinline)) static void store_unchecked(T* at, T value) { *at = value; }
// In shared memory it counts as a read: it races with plain writes, and not with other atomics.
template <typename T>
DEVICE T atomicAdd(T* at, T value) {
  static_assert(std::is_integral_v<T>, "float atomics would make results vary from run to run");
  T before = *at;
  store_unchecked(at, before + value);
  return before;
}

DEVICE char* shared_memory() { return machine::shared_memory(); }
DEVICE float half_to_float(unsigned short bits) { return machine::to_float(bits, false); }
DEVICE unsigned short float_to_half(float value) { return machine::from_float(value, false); }
DEVICE float fast_exp2(float x) { return x < -126 ? 0.f : exp2f(x); }
DEVICE unsigned mask_or(unsigned value, unsigned mask, unsigned bits) { return (value & mask) | bits; }
DEVICE int opaque(int value) { return value; }
DEVICE uint4 load_once(const void* global) { return *(const uint4*)global; }
template <typename T>
DEVICE T load_fresh(const T* global) { return *global; }
DEVICE void let_next_kernel_start() {}
DEVICE void wait_for_previous_kernel() { machine::wait_for_previous_kernel(); }
DEVICE void prefetch(const void* global, unsigned bytes) { machine::prefetch(global, bytes); }

DEVICE unsigned read_count(const int* counter) { return *counter; }

DEVICE unsigned count_around(int* counter, unsigned last) {
  unsigned before = *counter;
  *counter = before >= last ? 0 : before + 1;
  return before;
}

#if __CUDA_ARCH__ >= 800

template <bool BFLOAT>
DEVICE unsigned pack_pair(float low, float high) {
  return machine::from_float(low, BFLOAT) | (unsigned)machine::from_float(high, BFLOAT) << 16;
}

template <bool BFLOAT>
DEVICE unsigned add_pairs(unsigned a, unsigned b) {
  using machine::to_float;
  return pack_pair<BFLOAT>(to_float(a, BFLOAT) + to_float(b, BFLOAT), to_float(a >> 16, BFLOAT) + to_float(b >> 16, BFLOAT));
}

DEVICE unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  auto half = [&](int shift) { return fmaf(half_to_float(a >> shift), half_to_float(b >> shift), half_to_float(c >> shift)); };
  return pack_pair<false>(half(0), half(16));
}

template <bool BFLOAT>
DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) { machine::mma(c, a, b0, b1, BFLOAT); }

template <bool TRANSPOSED>
DEVICE void load_matrices(unsigned (&m)[4], const void* row) { machine::load_matrices(m, row, TRANSPOSED); }

DEVICE void copy_async(void* shared, const void* global, bool valid) { machine::copy_async(shared, global, 16, valid); }
DEVICE void copy_float_async(float* shared, const float* global, bool valid) { machine::copy_async(shared, global, 4, valid); }
DEVICE void commit_copies() { machine::commit_copies(); }

template <int PENDING>
DEVICE void wait_for_copies() { machine::wait_for_copies(PENDING); }

#endif
