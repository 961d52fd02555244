// What the product kernels share: their arguments, and which panels and tokens a block has.
//
// Weights are the A operand of mma and tokens the columns of B, so a batch of 8 wastes nothing. Codes widen
// to 16-bit floats exactly, and a group's float32 sum is multiplied by its float32 scale: no weight is rounded.
#pragma once
#include "epilogue.cuh"
#include "meeting.cuh"
#include "routing.cuh"
#include "staging.cuh"

constexpr int TILE_K = 64;

// One of the arrays of scales or offsets, and the part of it that a stage of the ring holds. All are in bytes,
// and for one panel. A plane that the format lacks is all zeros.
struct Plane {
  i64 at, size;
  i64 span_bits;  // log2 of the columns that share an entry
  i64 entry_size;
  i64 staged_at, staged_size;
};

struct ProductArgs {
  u8* x;  // rows are aligned to 16 bytes, and readable up to k rounded up to 8
  i64 x_stride, m;
  float* x_scales;  // what staging divided each row by, if it did
  Packed weight;
  Epilogue epilogue;
  float* sums;    // (split, row, n); if null, the product applies the epilogue to its own sums
  i64 sums_rows;
  int* counters;  // by which the blocks meet to add the splits; if null, linear_finish adds them
  i64 splits, split_tiles;  // of k
  i64 column_blocks;
  i64 paired;      // whether a block owns gate columns together with their partners
  i64 group_bits;  // log2 of the group size; 31 if a row has one scale
  Routes routes;
  Input input;  // if it has rows, the product stages them itself, in place of reading x
  i64 prefetched_stages;
  Plane scales, block_scales, offsets, block_offsets;
};

DEVICE int tile_count(const ProductArgs& a) { return ceil_div((int)a.weight.k, TILE_K); }

// The panel in one of the `slots` that a column block has. If they are paired, gates and partners alternate.
DEVICE int panel_in_slot(const ProductArgs& a, int column_block, int slot, int slots) {
  if (!a.paired) return column_block * slots + slot;
  return column_block * (slots / 2) + slot / 2 + slot % 2 * (int)(a.epilogue.width / PANEL);
}

// Slots past the weight's end read its last panel again, and their sums are dropped.
DEVICE i64 existing_panel(const ProductArgs& a, int panel) { return lesser(panel, (int)(a.weight.n - 1) / PANEL); }

DEVICE bool is_routed(const ProductArgs& a) { return ROUTED && a.routes.batches; }

// Turns the arguments of a grouped product into those of one batch with its expert; false if the batch is empty.
DEVICE bool narrow_to_batch(ProductArgs& a, int index) {
  const Batch batch = ((const Batch*)a.routes.batches)[index];
  const Expert& expert = expert_of(a.routes.routing, batch.expert);
  a.weight.data = expert.data;
  a.weight.scaling.data = expert.scaling;
  a.m = batch.count;
  a.routes.pairs += batch.first;
  a.routes.sources += batch.first;
  if (a.counters) a.counters += index * a.column_blocks * MEETING_COUNTERS;
  return batch.count > 0;
}

// The first token of the `index`-th run of TOKENS. A routed run is a batch, whose tokens are counted from 0.
DEVICE i64 find_tokens(ProductArgs& a, unsigned index) {
  if (!is_routed(a)) return (i64)index * TOKENS;
  narrow_to_batch(a, index);
  return 0;
}

DEVICE i64 x_row(const ProductArgs& a, i64 token) { return is_routed(a) ? a.routes.sources[token] : token; }

DEVICE i64 out_row(const ProductArgs& a, i64 token) { return is_routed(a) ? a.routes.pairs[token] : token; }

DEVICE float* partial_sums(const ProductArgs& a, i64 split, i64 token) {
  return a.sums + (split * a.sums_rows + out_row(a, token)) * a.weight.n;
}

DEVICE void emit(const ProductArgs& a, i64 split, i64 token, i64 col, float sum, float up) {
  if (token >= a.m || col >= (a.sums ? a.weight.n : a.epilogue.width)) return;
  if (a.sums) partial_sums(a, split, token)[col] = sum;
  else finish(a.epilogue, out_row(a, token), col, sum, up);
}
