// What the attention kernels share: the rows and keys that a block owns, its logits, and where its results go.
//
// A row is a (token, query head) of one key head, so grouped heads share every load of keys and values.
#pragma once
#include "args.cuh"
#include "softmax.cuh"

struct Keys {
  int lo, hi;
};

struct Block {
  Line line;
  int index, head, first, rows;  // the sequence, the key head, and the rows
  Keys keys;
  float* parts;  // where its rows leave their states if it has only a split of their keys, or null
};

DEVICE Keys visible(const AttendArgs& a, const Line& line, int token) {
  int hi = a.scoring.causal ? greater(line.keys - line.queries + token + 1, 0) : line.keys;
  return {a.scoring.window ? (int)greater(hi - a.scoring.window, 0ll) : 0, hi};
}

// The keys that any of the block's rows can see.
DEVICE Keys visible_to_any(const AttendArgs& a, const Block& b) {
  int group = a.group;
  return {visible(a, b.line, b.first / group).lo, visible(a, b.line, (b.first + b.rows - 1) / group).hi};
}

// The block's keys that all of its rows can see.
DEVICE Keys visible_to_all(const AttendArgs& a, const Block& b) {
  int group = a.group;
  return {greater(visible(a, b.line, (b.first + b.rows - 1) / group).lo, b.keys.lo),
          lesser(visible(a, b.line, b.first / group).hi, b.keys.hi)};
}

struct Query {
  int token, head;
};

DEVICE Query query_in(const AttendArgs& a, const Block& b, int row) {
  int group = a.group;
  return {(b.first + row) / group, b.head * group + (b.first + row) % group};
}

// Channel d of a row's query, rotated; 0 outside the block's rows or the head.
DEVICE float query_value(const AttendArgs& a, const Block& b, int row, int d) {
  if (row >= b.rows || d >= a.store.head_dim) return 0.f;
  Query q = query_in(a, b, row);
  return rotated(a.q, head_at(a.q, b.index, b.line.start + q.token, q.head), d, a.rope, b.line.q_position + q.token);
}

// Soft cap, ALiBi and mask, for a scaled score of a key that the query can see.
DEVICE float adjusted(const Scoring& o, const Block& b, Query q, int key, float score) {
  if (o.softcap) score = tanhf(__fdividef(score, o.softcap)) * o.softcap;
  if (o.slopes) {
    float distance = fabsf((float)(b.line.keys - b.line.queries + q.token - key));
    score = fmaf(distance, -o.slopes[b.index * o.slopes_stride + q.head], score);
  }
  if (o.mask.data) {
    float entry = load_float(head_at(o.mask, b.index, q.token, q.head) + key * o.mask.dim_stride, o.mask.dtype);
    score = o.mask.dtype != BOOL ? score + entry : entry ? score : -INFINITE;
  }
  return score;
}

// Writes one row's channels: final, with its sink, or as they stand into the row's part.
struct Writer {
  u8* at;
  i64 stride;
  int dtype, value_dim;
  float gain;

  __device__ __forceinline__ Writer(const AttendArgs& a, const Block& b, int row, Softmax state, bool leader)
      : value_dim(a.store.value_dim) {
    if (b.parts) {
      float* part = b.parts + row * (2 + value_dim);
      if (leader) part[0] = state.largest, part[1] = state.sum;
      at = (u8*)(part + 2), stride = 4, dtype = F32, gain = 1;
      return;
    }
    Query q = query_in(a, b, row);
    gain = 1;
    if (a.scoring.sinks) state.fold(a.scoring.sinks[q.head], 1.f, 0.f, gain);
    gain *= state.normaliser();
    at = head_at(a.out, b.index, b.line.start + q.token, q.head), stride = a.out.dim_stride, dtype = a.out.dtype;
    if (leader && a.lse.data) *(float*)head_at(a.lse, b.index, b.line.start + q.token, q.head) = state.log_sum_exp();
  }

  __device__ __forceinline__ void operator()(int d, float weighted) const {
    if (d < value_dim) store_float(at + d * stride, dtype, weighted * gain);
  }
};
