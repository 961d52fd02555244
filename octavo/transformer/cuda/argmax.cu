// The first maximum of each row of logits; -1 if the row has NaN, or if the maximum is infinite.
#include "choice.cuh"

DEVICE i64 block_max(i64 value) {
  i64* shared = (i64*)shared_memory();
  value = lanes_max(value);
  if (threadIdx.x % 32 == 0) shared[threadIdx.x / 32] = value;
  __syncthreads();
  UNROLL for (int warp = 0; warp < WARPS; ++warp) value = greater(value, shared[warp]);
  return value;
}

KERNEL __launch_bounds__(THREADS) argmax(const ChoiceLaunch a) {
  follow_previous_kernel();
  i64 row = blockIdx.x / (unsigned)a.chunks;
  i64 first = blockIdx.x % (unsigned)a.chunks * (i64)CHUNK + threadIdx.x;
  float logits[RUN];
  load_logits(logits, a.call, row, first, THREADS);
  i64 best = 0;
  UNROLL for (int i = 0; i < RUN; ++i) best = greater(best, rank_of(logits[i], lesser(first + i * THREADS, LAST_INDEX)));
  best = block_max(best);

  if (a.chunks > 1) {
    if (threadIdx.x == 0) a.parts[blockIdx.x] = best;
    if (!arrives_last(a.arrivals + row, a.chunks)) return;
    for (i64 chunk = threadIdx.x; chunk < a.chunks; chunk += THREADS)
      best = greater(best, load_fresh(a.parts + row * a.chunks + chunk));
    best = block_max(best);
  }
  bool finite = best >> 31 > key_of(-INFINITE) && best >> 31 < key_of(INFINITE);
  if (threadIdx.x == 0) a.call.tokens[row] = finite ? index_of(best) : -1;
}
