// The records of quant/args.py.
#pragma once
#include "common.cuh"

constexpr int PANEL = 16;
constexpr int BLOCK_BITS = 8;  // log2 of the columns that share the second level of a scale or an offset

enum Activation { IDENTITY, RELU, GELU, GELU_TANH, SILU, SWIGLU, GEGLU, GEGLU_TANH };
enum Rule { NEAREST, PADDLE, SEARCH };

struct Addressing {
  i64 *rows, *cols;
  i64 biased;
  i64 *high_rows, *high_cols;
};

struct Scaling {
  u8* data;
  i64 panel_bytes, scale_dtype, offset_dtype, offsets_at, block_scales_at, block_offsets_at, zero_points, code_shift;
};

struct Packed {
  u8* data;
  Scaling scaling;
  i64 n, k, group, groups, panel_bytes, table_low, table_high, rotated;
  int* columns;
};

struct RotateArgs {
  Matrix x, out;
  i64 rows, k, inverse;
};

struct QuantizeArgs {
  Matrix w;
  u8* codes;
  float *scales, *trials;
  i64 n_trials, n, k, group, groups, bits, scale_dtype, rule;
};

struct PermuteArgs {
  u8* source;
  Addressing source_at;
  u8* target;
  Addressing target_at;
  i64 n, k;
};

struct DecodeArgs {
  Packed weight;
  Addressing at;
  int* ids;
  Matrix out;
  i64 rows, scaled, add, caller_id_bytes;
};

struct FingerprintArgs {
  u8* data;
  i64 size;
  i64* total;
};

struct Epilogue {
  Matrix out, bias, residual;
  alignas(8) float residual_scale;
  i64 activation, width;
};

struct Routing {
  i64* addresses;
  i64 experts;
  int* indices;
  i64 pairs, pairs_per_row;
};

struct MixArgs {
  float* rows;
  Matrix gates, residual, out;
  i64 tokens, top, width;
};

// A row of `Routing::addresses`.
struct Expert {
  u8 *data, *scaling;
  int* columns;
};

DEVICE const Expert& expert_of(const Routing& routing, int index) { return ((const Expert*)routing.addresses)[index]; }

constexpr __device__ int bits_of(int code) {
  return code == F32 ? 32 : code <= BF16 ? 16 : code == I8 ? 8 : code == I6 ? 6 : code == I5 ? 5 : 4;
}

// The stored bits of one element of a weight in any layout.
DEVICE unsigned element_bits(const u8* data, const Addressing& at, i64 row, i64 col, int bits) {
  i64 position = at.rows[row] + at.cols[col];
  if (bits >= 8) return bits == 8 ? data[position] : bits == 16 ? ((const u16*)data)[position] : ((const unsigned*)data)[position];
  unsigned nibble = data[position >> 1] >> (position & 1) * 4 & 15;
  if (bits == 4) return nibble;
  i64 high = at.high_rows[row] + at.high_cols[col];
  return (nibble | data[high >> 3] >> (high & 7) << 4) & ((1 << bits) - 1);
}
