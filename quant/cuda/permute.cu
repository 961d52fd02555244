// Moves elements of BITS bits between layouts, by their offset tables. A thread owns an element.
#include "args.cuh"

// Neighbouring threads share a word. A field never crosses a byte.
DEVICE void set_bits(u8* data, i64 bit, unsigned value) { atomicOr((unsigned*)data + bit / 32, value << bit % 32); }

KERNEL __launch_bounds__(THREADS) permute(const PermuteArgs a) {
  i64 row = thread_index() / a.k, col = thread_index() % a.k;
  if (row >= a.n) return;
  unsigned value = element_bits(a.source, a.source_at, row, col, BITS);
  value ^= (unsigned)(a.source_at.biased ^ a.target_at.biased) << (BITS - 1);
  i64 to = a.target_at.rows[row] + a.target_at.cols[col];
  if (BITS < 8) set_bits(a.target, 4 * to, value & 15);
  else if (BITS == 8) a.target[to] = value;
  else if (BITS == 16) ((u16*)a.target)[to] = value;
  else ((unsigned*)a.target)[to] = value;
  if (BITS == 5 || BITS == 6) set_bits(a.target, a.target_at.high_rows[row] + a.target_at.high_cols[col], value >> 4);
}
