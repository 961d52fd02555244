// The records of attention/args.py, and finding a token in them.
#pragma once
#include "common.cuh"

enum Meta { K_SCALE, OUTLIERS, V_SCALE = 3, META_WORDS };

struct Line {
  int row, start, queries, keys, fresh, q_position, k_position;
};

// On a GPU, a pool's blocks follow each other evenly, so block_stride is not needed.
struct Pool {
  u8* data;
  i64 dtype, page_stride, head_stride, block_stride, token_stride, dim_stride;
};

struct Store {
  Pool k, v;
  float* meta;
  int* pages;
  i64 pages_stride, page_size, n_kv_heads, head_dim, value_dim, padded;
};

struct Rope {
  float* table;
  i64 dim, half;
};

struct Scoring {
  alignas(8) float scale;
  alignas(8) float softcap;
  float* slopes;
  i64 slopes_stride;
  Heads mask;
  i64 causal, window;
  float* sinks;
};

struct AppendArgs {
  Heads k, v;
  Store store;
  int* sequences;
  Rope rope;
  i64 tokens;
};

struct AttendArgs {
  Heads q, out, lse;
  Store store;
  int* sequences;
  Rope rope;
  Scoring scoring;
  i64 group;
};

struct MergeArgs {
  u8 *o1, *o2, *out;
  float *lse1, *lse2, *lse;
  i64 dtype, rows, head_dim;
};

struct Place {
  int page, slot;
};

DEVICE Place locate(const Store& s, int row, int token) {
  if (!s.pages) return {row, token};
  unsigned size = s.page_size;
  return {s.pages[row * s.pages_stride + token / size], (int)(token % size)};
}

DEVICE u8* slot_at(const Pool& pool, Place at, int head) {
  return pool.data + at.page * pool.page_stride + head * pool.head_stride + at.slot * pool.token_stride;
}

DEVICE float& meta_word(const Store& s, Place at, int head, int word) {
  return s.meta[((at.page * s.n_kv_heads + head) * META_WORDS + word) * s.page_size + at.slot];
}

// The words of an int8 key's outliers, in a kernel for heads of up to WIDTH. No kernel serves both sides of 256.
template <int WIDTH>
struct Outlier {
  static constexpr unsigned BITS = WIDTH <= 256 ? 8 : 10, MASK = (1 << BITS) - 1;  // that hold the channel
  float word;

  __device__ __forceinline__ int channel() const { return __float_as_uint(word) & MASK; }
  __device__ __forceinline__ float value() const { return __uint_as_float(__float_as_uint(word) & ~MASK); }
};

DEVICE u8* head_at(const Heads& x, int sequence, int token, int head) {
  return x.data + sequence * x.batch_stride + token * x.token_stride + head * x.head_stride;
}

// `value` is channel d, below rope.dim, of the head at `at`.
DEVICE float rotate(float value, const Heads& x, const u8* at, int d, const Rope& rope, int position) {
  int half = rope.half;
  bool leads = d / half % 2 == 0;
  float partner = load_float(at + (leads ? d + half : d - half) * x.dim_stride, x.dtype);
  const float* cos = rope.table + (i64)(position < 0 ? -position : position) * 2 * rope.dim;
  float turn = partner * cos[rope.dim + d];
  return value * cos[d] + (leads != (position < 0) ? -turn : turn);
}

// Channel d of the head at `at`, rotated.
DEVICE float rotated(const Heads& x, const u8* at, int d, const Rope& rope, int position) {
  float value = load_float(at + d * x.dim_stride, x.dtype);
  return d < rope.dim ? rotate(value, x, at, d, rope, position) : value;
}
