// The records of quant/args.py.
#pragma once
#include "common.cuh"

constexpr int PANEL = 16;

enum Activation { IDENTITY, RELU, GELU, GELU_TANH, SILU, SWIGLU, GEGLU };
enum Rule { NEAREST, PADDLE, SEARCH };

struct Addressing {
  i64 *rows, *cols;
  i64 biased;
};

struct Packed {
  u8* data;
  float* scales;
  i64 n, k, group, groups, panel_bytes;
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

// The stored bits of the element at `position` of a weight.
DEVICE unsigned element_bits(const u8* data, i64 position, int bits) {
  if (bits == 4) return data[position >> 1] >> (position & 1) * 4 & 15;
  return bits == 8 ? data[position] : bits == 16 ? ((const u16*)data)[position] : ((const unsigned*)data)[position];
}
