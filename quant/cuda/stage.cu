// Copies activations that the products cannot read in place, padding each row with zeros.
#include "common.cuh"

struct StageArgs {
  Matrix x, out;
  i64 m, k, padded;
};

KERNEL __launch_bounds__(THREADS) stage(const StageArgs a) {
  follow_previous_kernel();
  i64 row = thread_index() / a.padded, col = thread_index() % a.padded;
  if (row < a.m) store(a.out, row, col, col < a.k ? load(a.x, row, col) : 0.f);
}
