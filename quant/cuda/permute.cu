// Moves elements of BITS bits between layouts, by their offset tables. A thread owns an element.
#include "args.cuh"

KERNEL __launch_bounds__(THREADS) permute(const PermuteArgs a) {
  i64 row = thread_index() / a.k, col = thread_index() % a.k;
  if (row >= a.n) return;
  unsigned value = element_bits(a.source, a.source_at.rows[row] + a.source_at.cols[col], BITS);
  value ^= (unsigned)(a.source_at.biased ^ a.target_at.biased) << (BITS - 1);
  i64 to = a.target_at.rows[row] + a.target_at.cols[col];
  if (BITS == 4) atomicOr((unsigned*)a.target + to / 8, value << to % 8 * 4);
  else if (BITS == 8) a.target[to] = value;
  else if (BITS == 16) ((u16*)a.target)[to] = value;
  else ((unsigned*)a.target)[to] = value;
}
