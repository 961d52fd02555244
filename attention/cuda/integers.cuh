// A caller's lengths or positions, which nobody has checked.
#pragma once
#include "common.cuh"

struct Integers {
  u8* data;
  i64 size, stride;  // in bytes
};

// Clamped to -1..2^31, which keeps a bad value bad and lets sums of a few never overflow.
DEVICE i64 integer_at(const Integers& x, i64 index, i64 offset = 0) {
  const u8* at = x.data + offset + index * x.stride;
  i64 value = x.size == 8 ? *(const i64*)at : *(const int*)at;
  return lesser(greater(value, -1ll), 1ll << 31);
}

DEVICE i64 integer_or(const Integers& x, i64 index, i64 absent) { return x.data ? integer_at(x, index) : absent; }
