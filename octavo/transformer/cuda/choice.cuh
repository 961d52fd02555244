// What the three kernels that choose a token share. transformer/choice.py describes the method.
//
// One multiprocessor would take 5 to 10 us just to read a row of 128256 logits, and a draw reads it up to
// eleven times. So a block owns only CHUNK logits, and the last block of a row to finish draws the conclusion.
// Everything that is summed is an integer, so the order in which blocks and atomics land cannot matter.
#pragma once
#include "ranking.cuh"

using u64 = unsigned long long;

constexpr int RUN = CHUNK / THREADS;  // logits for each thread
constexpr int WARPS = THREADS / 32;
constexpr int SCAN_BYTES = 256;  // the start of shared memory serves the functions here

struct ChoiceArgs {
  float* logits;
  int *draws, *tokens;
  i64 rows, width;
  alignas(8) float peak_weight;
};

struct ChoiceLaunch {
  ChoiceArgs call;
  int *arrivals, *bins;
  i64 *parts, *searches;
  i64 chunks, round;
};

struct Draw {
  float scale;
  int top_k;
  double top_p, min_p, uniform;
};

// The first three are searches under way. The last two say what `draw_token` has left to do.
enum Phase { TOP_K, TOP_P, RANKED_DRAW, AMONG_KEPT, AMONG_TIES };

// A row's progress. A search has narrowed the keys to those from `low` to `high`; once it has ended, the kept
// tokens are those above `high`, and the first `ties` of those within the range.
struct Search {
  i64 phase, low, high;
  i64 target;  // what is left of the count or weight to pass; negative until the row's total is known
  i64 before;  // the weight of the keys above `high`
  i64 ties, tie_weight;
  i64 nucleus;  // the weight that top-p has kept
};

constexpr i64 HIGHEST_KEY = 0xFFFFFFFFll;

DEVICE const Draw& draw_of(const ChoiceLaunch& a, i64 row) { return ((const Draw*)a.call.draws)[row]; }

DEVICE Search& stored_search(const ChoiceLaunch& a, i64 row) { return *(Search*)(a.searches + 8 * row); }

DEVICE Search current_search(const ChoiceLaunch& a, i64 row, const Draw& draw) {
  bool has_top_k = draw.top_k < a.call.width;
  if (!has_top_k && draw.top_p >= 1) return {AMONG_KEPT, 0, -1, -1, 0, 0, 0, 0};
  if (a.round) return stored_search(a, row);
  return {has_top_k ? TOP_K : TOP_P, 0, HIGHEST_KEY, -1, 0, 0, 0, 0};
}

// The logits at first, first + step, ..., and -inf past the row's end. Adding zero makes -0.0 tie with 0.0.
DEVICE void load_logits(float (&values)[RUN], const ChoiceArgs& c, i64 row, i64 first, int step) {
  const float* logits = c.logits + row * c.width;
  UNROLL for (int i = 0; i < RUN; ++i) values[i] = logits[lesser(first + i * step, c.width - 1)];
  UNROLL for (int i = 0; i < RUN; ++i) values[i] = choose(first + i * step < c.width, values[i] + 0.f, -INFINITE);
}

// How logits become weights. A token with less than the share `floor` of the peak's weight has none.
struct Scale {
  float peak, factor, floor;
};

// Top-p weighs the tokens that min-p then drops, so the floor waits until top-p has found its edge.
DEVICE Scale scale_of(float peak, const Draw& draw, const Search& s) {
  return {peak, draw.scale, draw.top_p < 1 && s.phase <= TOP_P ? 0.f : (float)draw.min_p};
}

DEVICE i64 weight_of(const ChoiceArgs& c, float logit, Scale scale) {
  float share = fast_exp2((logit - scale.peak) * scale.factor * LOG2_E);
  return share >= scale.floor ? (i64)(share * c.peak_weight) : 0;
}

DEVICE i64 point_on(i64 weight, double uniform) { return lesser((i64)(uniform * weight), weight - 1); }

// What another block of this launch wrote, which L1 must not serve.
DEVICE i64 load_fresh(const i64* at) { return *(const volatile i64*)at; }

struct alignas(16) Tally {
  i64 count, weight;
};

DEVICE Tally operator+(Tally a, Tally b) { return {a.count + b.count, a.weight + b.weight}; }

// The sum of what the threads before this one give. `total` gets the whole block's.
DEVICE Tally sum_before(Tally mine, Tally& total) {
  static_assert(WARPS * sizeof(Tally) <= SCAN_BYTES / 2);
  Tally* shared = (Tally*)shared_memory();
  int lane = threadIdx.x % 32;
  Tally sum = mine;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    int source = greater(lane - step, 0);
    Tally other = {__shfl_sync(ALL_LANES, sum.count, source), __shfl_sync(ALL_LANES, sum.weight, source)};
    if (lane >= step) sum = sum + other;
  }
  __syncthreads();  // an earlier call may still be reading
  if (lane == 31) shared[threadIdx.x / 32] = sum;
  __syncthreads();
  Tally before = {sum.count - mine.count, sum.weight - mine.weight};
  total = {0, 0};
  UNROLL for (int warp = 0; warp < WARPS; ++warp) {
    if (warp == threadIdx.x / 32) before = before + total;
    total = total + shared[warp];
  }
  return before;
}
