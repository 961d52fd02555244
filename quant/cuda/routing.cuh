// Grouping the pairs of a token and a slot by their experts, for a grouped product.
//
// The pairs are sorted by expert, and each expert's are cut into batches of at most `batch_size`. To the product a
// batch is a small x with a weight of its own. A block sorts one expert's pairs, and finds their place by counting
// those of lower experts, so no block waits for another. Their order within an expert may vary, which changes no bits.
#pragma once
#include "args.cuh"

struct alignas(16) Batch {
  int expert, first, count, unused;
};

struct Routes {
  Routing routing;
  int* pairs;    // in sorted order: the rows of the result
  int* sources;  // and the row of x that each of them reads
  int* batches;  // null if the product is not grouped
  i64 batch_size;
};

// The first batch of an expert whose pairs start at `first`. Each of the two terms leaves every expert room for all
// its batches, and so does the lesser. The product launches as many as this gives after the last expert.
DEVICE int first_batch(const Routes& r, int expert, int first) { return lesser(first, first / (int)r.batch_size + expert); }

// `counts` is three ints of shared memory.
DEVICE void sort_pairs(const Routes& r, int expert, int pairs_per_source, int* counts) {
  enum { LOWER, OWN, PLACED };
  const int* indices = r.routing.indices;
  int pairs = r.routing.pairs, lower = 0, own = 0;
  if (threadIdx.x <= PLACED) counts[threadIdx.x] = 0;
  _Pragma("unroll 8") for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
    lower += (unsigned)indices[pair] < expert;
    own += indices[pair] == expert;
  }
  int warp_lower = lanes_sum(lower), warp_own = lanes_sum(own);
  __syncthreads();
  if (threadIdx.x % 32 == 0) atomicAdd(counts + LOWER, warp_lower), atomicAdd(counts + OWN, warp_own);
  __syncthreads();
  int first = counts[LOWER], count = counts[OWN];

  int place = own ? first + atomicAdd(counts + PLACED, own) : 0;
  _Pragma("unroll 8") for (int pair = threadIdx.x; pair < pairs; pair += THREADS) {
    if (indices[pair] != expert) continue;
    r.pairs[place] = pair;
    r.sources[place++] = pair / pairs_per_source;
  }

  // The last expert also empties the batches that pairs with no expert would have had.
  int start = first_batch(r, expert, first), size = r.batch_size;
  int stop = first_batch(r, expert + 1, expert + 1 == r.routing.experts ? pairs : first + count);
  for (int i = threadIdx.x; i < stop - start; i += THREADS) {
    int skipped = lesser((i64)i * size, (i64)count);
    ((Batch*)r.batches)[start + i] = Batch{expert, first + skipped, lesser(count - skipped, size), 0};
  }
}

// Pairs whose index names no expert are in no batch. Their rows of `result` get NaN.
DEVICE void mark_strays(const Routing& routing, const Matrix& result, i64 width) {
  for (int pair = threadIdx.x; pair < routing.pairs; pair += THREADS)
    if ((unsigned)routing.indices[pair] >= routing.experts)
      for (i64 col = 0; col < width; ++col) store(result, pair, col, NOT_A_NUMBER);
}
