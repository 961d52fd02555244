// How the blocks that hold the splits of one column block share the adding of them.
//
// The sums are cut into slices. A block that finishes waits a little for the others, and once all have, it takes
// slices until none is left. The wait is bounded, so blocks need not run at the same time: the last to finish
// never waits, and does whatever the others have left. Who adds a slice does not change its bits.
#pragma once
#include "common.cuh"

constexpr int MEETING_COUNTERS = 3;

// Every thread of the block makes the same calls, and the first does the counting.
struct Meeting {
  enum Counter { ARRIVED, TICKETS, LEFT };
  static constexpr int PATIENCE = 32;  // looks at the counter, each a trip to L2
  static constexpr unsigned NO_WRAP = 0xFFFFFFFFu;
  int* counters;
  int blocks, ticket = -1;

  // To be made once the block's own sums are written.
  __device__ __forceinline__ Meeting(int* counters, int blocks) : counters(counters), blocks(blocks) {
    __syncthreads();
    if (threadIdx.x) return;
    int arrived = count_around(counters + ARRIVED, NO_WRAP) + 1;
    ROLLED for (int look = 0; look < PATIENCE && arrived < blocks; ++look) arrived = read_count(counters + ARRIVED);
    if (arrived == blocks) ticket = count_around(counters + TICKETS, NO_WRAP);
  }

  // Calls `add(slice)` for this block's slices, and leaves the counters at zero once all blocks are through.
  template <typename Add>
  __device__ __forceinline__ void share(int slices, Add add) {
    ROLLED for (int slice = 0; slice < slices; ++slice) {
      if (!__syncthreads_or(ticket == slice)) continue;
      add(slice);
      if (threadIdx.x == 0) ticket = count_around(counters + TICKETS, NO_WRAP);
    }
    if (threadIdx.x == 0 && count_around(counters + LEFT, blocks - 1) == blocks - 1) counters[ARRIVED] = counters[TICKETS] = 0;
  }
};
