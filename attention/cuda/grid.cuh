// How the kernels for many queries divide a call among blocks.
//
// A block owns a run of rows of one sequence and key head. With too few blocks to fill the GPU, keys are cut at
// multiples of `span`; each piece leaves a softmax state in `parts`, and the fold kernel merges them in order.
#pragma once
#include "block.cuh"

struct PlanArgs {
  AttendArgs call;
  i64 batch;
  i64 decode_rows;   // a sequence with no more rows than this is left to attend_decode
  i64 rows, blocks;  // the most rows of a sequence and key head, and the blocks that cover them
  i64 listed;        // whether the grid has blocks only for the rows that exist, not `blocks` for every sequence
  i64 splits, span;
  float* parts;  // (sequence, key head, split, row, 2 + value_dim); null if keys are not split
};

DEVICE int rows_of(const PlanArgs& p, const Line& line) {
  int rows = line.queries * (int)p.call.group;
  return rows > p.decode_rows ? rows : 0;
}

struct RowRun {
  int sequence, number;
};

// Run `index` of a list of every sequence's runs of rows, each from its last. Past the list's end, number is -1.
DEVICE RowRun find_listed(const PlanArgs& p, int index, int height) {
  const Line* lines = (const Line*)p.call.sequences;
  for (int first = 0; first < p.batch; first += 32) {
    int sequence = first + threadIdx.x % 32, runs = sequence < p.batch ? ceil_div(rows_of(p, lines[sequence]), height) : 0;
    int through = lanes_running_sum(runs), lanes_before = lanes_sum((int)(through <= index));
    if (lanes_before < 32) return {first + lanes_before, __shfl_sync(ALL_LANES, through, lanes_before) - 1 - index};
    index -= __shfl_sync(ALL_LANES, through, 31);
  }
  return {0, -1};
}

// The last rows of every head come first: under a causal mask they take longest. `rows` may be 0 or less.
DEVICE Block find_block(const PlanArgs& p, int height) {
  const AttendArgs& a = p.call;
  unsigned splits = p.splits, heads = a.store.n_kv_heads, batch = p.batch, index = blockIdx.x / splits / heads;
  int split = blockIdx.x % splits;
  RowRun run = p.listed ? find_listed(p, index, height) : RowRun{(int)(index % batch), (int)(p.blocks - 1 - index / batch)};
  Block b;
  b.index = run.sequence, b.head = blockIdx.x / splits % heads;
  b.line = ((const Line*)a.sequences)[b.index];
  b.first = run.number * height, b.rows = run.number < 0 ? 0 : lesser(height, rows_of(p, b.line) - b.first);
  b.keys = visible_to_any(a, b);
  b.parts = nullptr;
  if (p.parts) {
    i64 part = ((i64)b.index * heads + b.head) * splits + split, start = (b.keys.lo / p.span + split) * p.span;
    b.parts = p.parts + (part * p.rows + b.first) * (2 + a.store.value_dim);
    b.keys = {(int)greater((i64)b.keys.lo, lesser(start, (i64)b.keys.hi)), (int)lesser((i64)b.keys.hi, start + p.span)};
  }
  return b;
}
