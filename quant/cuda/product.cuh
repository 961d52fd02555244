// What the product kernels share: their arguments, the "cuda" layout, and the epilogue.
//
// Weights are the A operand of mma and tokens the columns of B, so a batch of 8 wastes nothing. Codes widen
// to 16-bit floats exactly, and a group's float32 sum is multiplied by its float32 scale: no weight is rounded.
#pragma once
#include "args.cuh"

constexpr int TILE_K = 64;

// A norm that the product applies to float32 rows as it reads them, in place of reading x.
struct InputNorm {
  Matrix rows, weight, bias;
  alignas(8) float eps;
  i64 centred;
};

struct ProductArgs {
  u8* x;  // rows are aligned to 16 bytes, and readable up to k rounded up to 8
  i64 x_stride, m;
  Packed weight;
  Epilogue epilogue;
  float* sums;    // (split, m, n); if null, the product applies the epilogue to its own sums
  int* counters;  // by which the blocks meet to add the splits; if null, linear_finish adds them
  i64 splits, split_tiles;  // of k
  i64 column_blocks;
  i64 paired;      // whether a block owns gate columns together with their partners
  i64 group_bits;  // log2 of the group size; 31 if a row has one scale
  i64 prefetched_stages;
  InputNorm norm;
};

DEVICE int tile_count(const ProductArgs& a) { return ceil_div((int)a.weight.k, TILE_K); }

// The panel in one of the `slots` that a column block has. If they are paired, gates and partners alternate.
DEVICE int panel_in_slot(const ProductArgs& a, int column_block, int slot, int slots) {
  if (!a.paired) return column_block * slots + slot;
  return column_block * (slots / 2) + slot / 2 + slot % 2 * (int)(a.epilogue.width / PANEL);
}

// Slots past the weight's end read its last panel again, and their sums are dropped.
DEVICE i64 existing_panel(const ProductArgs& a, int panel) { return lesser(panel, (int)(a.weight.n - 1) / PANEL); }

DEVICE float activate(float x, int activation) {
  if (activation == IDENTITY) return x;
  if (activation == RELU) return greater(x, 0.f);
  if (activation == GELU || activation == GEGLU) return 0.5f * x * erfcf(x * -0.70710678f);
  float z = activation == GELU_TANH ? 1.5957691216f * x * fmaf(x * x, 0.044715f, 1.f) : x;
  return __fdividef(x, 1.f + expf(-z));
}

// The epilogue of one column of the output.
struct Column {
  const Epilogue& e;
  i64 col;
  float bias = -0.f, up_bias = -0.f;  // adding -0 changes no bits

  __device__ __forceinline__ Column(const Epilogue& e, i64 col) : e(e), col(col) {
    if (!e.bias.data) return;
    bias = load(e.bias, 0, col);
    if (e.activation >= SWIGLU) up_bias = load(e.bias, 0, e.width + col);
  }

  __device__ __forceinline__ void finish(i64 token, float sum, float up, float residual) const {
    float y = activate(sum + bias, e.activation);
    if (e.activation >= SWIGLU) y *= up + up_bias;
    store(e.out, token, col, e.residual.data ? fmaf(residual, e.residual_scale, y) : y);
  }
};

DEVICE void finish(const Epilogue& e, i64 token, i64 col, float sum, float up) {
  Column(e, col).finish(token, sum, up, e.residual.data ? load(e.residual, token, col) : 0.f);
}

DEVICE void emit(const ProductArgs& a, i64 split, i64 token, i64 col, float sum, float up) {
  if (token >= a.m || col >= (a.sums ? a.weight.n : a.epilogue.width)) return;
  if (a.sums) a.sums[(split * a.m + token) * a.weight.n + col] = sum;
  else finish(a.epilogue, token, col, sum, up);
}
