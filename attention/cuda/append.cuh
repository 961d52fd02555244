// One warp rotates, encodes and stores a new key and value of one head. A lane owns every 32nd channel.
#pragma once
#include "args.cuh"

// A key that would round to infinity becomes NaN: an infinite one could score -inf, and silently drop out.
DEVICE float storable_key(float value, int dtype) {
  int overflow = dtype == F16 ? 0x477FF000 : dtype == BF16 ? 0x7F7F8000 : 0x7F800000;  // as magnitude bits
  return magnitude_bits(value) < overflow ? value : NOT_A_NUMBER;
}

// Zeroes the channel of largest magnitude, the first of a tie, and returns its word.
template <int N>
DEVICE float take_outlier(float (&values)[N], int lane) {
  constexpr int BITS = Outlier<32 * N>::BITS, MASK = Outlier<32 * N>::MASK;
  i64 best = -1;  // the magnitude, then the channel reversed, then the sign
  UNROLL for (int i = 0; i < N; ++i) {
    i64 rank = (i64)magnitude_bits(values[i]) << (BITS + 1) | (MASK - lane - 32 * i) << 1 | __float_as_uint(values[i]) >> 31;
    best = greater(best, rank);
  }
  best = lanes_max(best);
  unsigned channel = MASK - (best >> 1 & MASK);
  UNROLL for (int i = 0; i < N; ++i) values[i] = lane + 32 * i == channel ? 0.f : values[i];
  return __uint_as_float((unsigned)(best & 1) << 31 | ((unsigned)(best >> (BITS + 1)) & ~MASK) | channel);
}

// Replaces values with int8 codes, and returns their scale: NaN if any is not finite.
template <int N>
DEVICE float round_to_codes(float (&values)[N]) {
  int bits = 0;
  UNROLL for (int i = 0; i < N; ++i) bits = greater(bits, magnitude_bits(values[i]));
  float largest = __uint_as_float(lanes_max(bits)), scale = largest < INFINITE ? largest / 127.f : NOT_A_NUMBER;
  UNROLL for (int i = 0; i < N; ++i) {
    float ratio = values[i] / scale;
    values[i] = ratio == ratio ? rintf(lesser(greater(ratio, -127.f), 127.f)) : 0.f;
  }
  return scale;
}

template <int N>
DEVICE void put(const Store& s, const Pool& pool, int dim, Place at, int head, int word, float (&values)[N], int lane) {
  if (pool.dtype == I8) {
    float scale = round_to_codes(values);
    if (lane == 0) meta_word(s, at, head, word) = scale;
  }
  u8* target = slot_at(pool, at, head);
  UNROLL for (int i = 0; i < N; ++i)
    if (int d = lane + 32 * i; d < dim) store_float(target + d * pool.dim_stride, pool.dtype, values[i]);
}

// A lane has N channels. Indices are clamped, since a branch would make each load wait for the last.
template <int N>
DEVICE void append_head(const AppendArgs& a, const Line& line, int index, int token, int head) {
  const Store& s = a.store;
  int lane = opaque(threadIdx.x % 32), head_dim = s.head_dim, rope_dim = a.rope.dim, half = a.rope.half, position = line.k_position + token;
  int value_dim = s.value_dim;
  Place at = locate(s, line.row, line.keys - line.fresh + token);
  float cos[N], sin[N], keys[2 * N], values[N];  // the keys are followed by their partners
  int channels[2 * N];
  UNROLL for (int i = 0; i < N; ++i) channels[i] = channels[N + i] = lesser(lane + 32 * i, head_dim - 1);
  if (rope_dim) {
    const float* angles = a.rope.table + (i64)greater(position, -position) * 2 * rope_dim;
    UNROLL for (int i = 0; i < N; ++i) {
      unsigned d = lesser(lane + 32 * i, rope_dim - 1);
      cos[i] = angles[d], sin[i] = angles[rope_dim + d], channels[N + i] = d / half % 2 ? d - half : d + half;
    }
  }
  const u8 *key = head_at(a.k, index, line.start + token, head), *value = head_at(a.v, index, line.start + token, head);
  load_floats(keys, a.k.dtype, [&](int i) { return key + channels[i] * a.k.dim_stride; });
  if (a.v.data) load_floats(values, a.v.dtype, [&](int i) { return value + lesser(channels[i], value_dim - 1) * a.v.dim_stride; });

  float rotated[N];
  UNROLL for (int i = 0, d = lane; i < N; ++i, d += 32) {
    rotated[i] = keys[i];
    if (d < rope_dim) {
      float turn = keys[N + i] * sin[i];
      rotated[i] = keys[i] * cos[i] + ((channels[N + i] > d) != (position < 0) ? -turn : turn);
    }
    rotated[i] = d < head_dim ? storable_key(rotated[i], s.k.dtype) : 0.f;
  }
  for (int word = OUTLIERS; word < V_SCALE && s.k.dtype == I8; ++word) {
    float outlier = take_outlier(rotated, lane);
    if (lane == 0) meta_word(s, at, head, word) = outlier;
  }
  put(s, s.k, head_dim, at, head, K_SCALE, rotated, lane);
  if (!a.v.data) return;
  UNROLL for (int i = 0; i < N; ++i) values[i] = lane + 32 * i < value_dim ? values[i] : 0.f;
  put(s, s.v, value_dim, at, head, V_SCALE, values, lane);
}
