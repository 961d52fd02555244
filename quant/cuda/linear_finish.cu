// Adds the splits of k in order, and applies the epilogue. A thread owns an output.
#include "epilogue.cuh"

struct FinishArgs {
  float* sums;  // (splits, m, n)
  i64 splits, m, n;
  Epilogue epilogue;
};

KERNEL __launch_bounds__(THREADS) linear_finish(const FinishArgs a) {
  follow_previous_kernel();
  const Epilogue& e = a.epilogue;
  i64 token = thread_index() / e.width, col = thread_index() % e.width;
  if (token >= a.m) return;
  float sum = 0, up = 0;
  for (i64 split = 0; split < a.splits; ++split) {
    const float* row = a.sums + (split * a.m + token) * a.n;
    sum += row[col];
    if (e.activation >= SWIGLU) up += row[e.width + col];
  }
  finish(e, token, col, sum, up);
}
