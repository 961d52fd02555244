// The CPU's fingerprint of memory. The sum is of integers, so the order of the atomics does not matter.
#include "args.cuh"

using u64 = unsigned long long;

constexpr u64 MIX_POSITION = 0x1E3779B97F4A7C15, MIX_WORD = 0x3F58476D1CE4E5B9;

DEVICE u64 mix(u64 word, u64 position) {
  u64 x = (word ^ (position + 1) * MIX_POSITION) * MIX_WORD;
  x = (x ^ x >> 32) * MIX_WORD;
  return x ^ x >> 32;
}

KERNEL __launch_bounds__(THREADS) fingerprint(const FingerprintArgs a) {
  i64 whole = a.size / 8, tail = 8 * whole + thread_index();
  u64 total = tail < a.size ? mix(a.data[tail], tail) : 0;
  for (i64 i = thread_index(); i < whole; i += (i64)gridDim.x * THREADS) total += mix(((const u64*)a.data)[i], i);
  total = lanes_sum(total);
  if (threadIdx.x % 32 == 0) atomicAdd((u64*)a.total, total);
}
