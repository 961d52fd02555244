// The order of a row's tokens, as integers.
#pragma once
#include "common.cuh"

constexpr i64 LAST_INDEX = 0x7FFFFFFF;
constexpr i64 ABOVE_ALL = 0x7FFFFFFFFFFFFFFFll;  // no rank reaches it

// An integer that orders as the floats do.
DEVICE unsigned key_of(float logit) {
  unsigned bits = __float_as_uint(logit);
  return bits ^ (bits >> 31 ? 0xFFFFFFFFu : 0x80000000u);
}

// One integer that ranks by logit, with NaN as infinity, and then by the lower index.
DEVICE i64 rank_of(float logit, i64 index) {
  return (i64)key_of(logit == logit ? logit : INFINITE) << 31 | (LAST_INDEX - index);
}

DEVICE int index_of(i64 rank) { return LAST_INDEX - (rank & LAST_INDEX); }
