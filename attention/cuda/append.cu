// Rotates, encodes and stores new keys and values. A warp owns one head of every `turn`-th token.
#include "args.cuh"

struct AppendLaunch {
  AppendArgs call;
  i64 batch, turn;
};

// A key that would round to infinity becomes NaN: an infinite one could score -inf, and silently drop out.
DEVICE float storable_key(float value, int dtype) {
  int overflow = dtype == F16 ? 0x477FF000 : dtype == BF16 ? 0x7F7F8000 : 0x7F800000;  // as magnitude bits
  return magnitude_bits(value) < overflow ? value : NOT_A_NUMBER;
}

// Zeroes the channel of largest magnitude, the first of a tie, and returns its word.
DEVICE float take_outlier(float (&values)[PER_LANE], int lane) {
  i64 best = -1;  // the magnitude, then the channel reversed, then the sign
  UNROLL for (int i = 0; i < PER_LANE; ++i) {
    i64 rank = (i64)magnitude_bits(values[i]) << 9 | (255 - lane - 32 * i) << 1 | __float_as_uint(values[i]) >> 31;
    best = greater(best, rank);
  }
  best = lanes_max(best);
  unsigned channel = 255 - (best >> 1 & 255);
  UNROLL for (int i = 0; i < PER_LANE; ++i) values[i] = lane + 32 * i == channel ? 0.f : values[i];
  return __uint_as_float((unsigned)(best & 1) << 31 | ((unsigned)(best >> 9) & ~0xFFu) | channel);
}

// Replaces values with int8 codes, and returns their scale: NaN if any is not finite.
DEVICE float round_to_codes(float (&values)[PER_LANE]) {
  int bits = 0;
  UNROLL for (int i = 0; i < PER_LANE; ++i) bits = greater(bits, magnitude_bits(values[i]));
  float largest = __uint_as_float(lanes_max(bits)), scale = largest < INFINITE ? largest / 127.f : NOT_A_NUMBER;
  UNROLL for (int i = 0; i < PER_LANE; ++i) {
    float ratio = values[i] / scale;
    values[i] = ratio == ratio ? rintf(lesser(greater(ratio, -127.f), 127.f)) : 0.f;
  }
  return scale;
}

DEVICE void put(const Store& s, const Pool& pool, Place at, int head, int word, float (&values)[PER_LANE], int lane) {
  if (pool.dtype == I8) {
    float scale = round_to_codes(values);
    if (lane == 0) meta_word(s, at, head, word) = scale;
  }
  u8* target = slot_at(pool, at, head);
  UNROLL for (int i = 0; i < PER_LANE; ++i)
    if (int d = lane + 32 * i; d < s.head_dim) store_float(target + d * pool.dim_stride, pool.dtype, values[i]);
}

DEVICE void append_head(const AppendArgs& a, const Line& line, int index, int token, int head, int lane) {
  const Store& s = a.store;
  Place at = locate(s, line.row, line.keys - line.fresh + token);

  float values[PER_LANE];
  const u8* source = head_at(a.k, index, line.start + token, head);
  UNROLL for (int i = 0, d = lane; i < PER_LANE; ++i, d += 32)
    values[i] = d < s.head_dim ? storable_key(rotated(a.k, source, d, a.rope, line.k_position + token), s.k.dtype) : 0.f;
  for (int word = OUTLIERS; word < V_SCALE && s.k.dtype == I8; ++word) {
    float outlier = take_outlier(values, lane);
    if (lane == 0) meta_word(s, at, head, word) = outlier;
  }
  put(s, s.k, at, head, K_SCALE, values, lane);
  if (!a.v.data) return;
  source = head_at(a.v, index, line.start + token, head);
  UNROLL for (int i = 0, d = lane; i < PER_LANE; ++i, d += 32)
    values[i] = d < s.head_dim ? load_float(source + d * a.v.dim_stride, a.v.dtype) : 0.f;
  put(s, s.v, at, head, V_SCALE, values, lane);
}

KERNEL __launch_bounds__(THREADS, 1) append(const AppendLaunch launch) {
  const AppendArgs& a = launch.call;
  i64 task = thread_index() / 32, n_heads = a.store.n_kv_heads, index = task / n_heads / launch.turn;
  if (index >= launch.batch) return;
  const Line line = ((const Line*)a.sequences)[index];
  ROLLED for (int token = task / n_heads % launch.turn; token < line.fresh; token += launch.turn)
    append_head(a, line, index, token, task % n_heads, threadIdx.x % 32);
}
