// `merge_attention`. A thread owns an element.
#include "args.cuh"
#include "softmax.cuh"

KERNEL __launch_bounds__(THREADS) merge(const MergeArgs a) {
  i64 row = thread_index() / a.head_dim, at = thread_index() * item_size(a.dtype);
  if (row >= a.rows) return;
  Softmax state;
  float weighted = 0;
  state.fold(a.lse1[row], a.lse1[row] != -INFINITE, load_float(a.o1 + at, a.dtype), weighted);
  state.fold(a.lse2[row], a.lse2[row] != -INFINITE, load_float(a.o2 + at, a.dtype), weighted);
  store_float(a.out + at, a.dtype, weighted * state.normaliser());
  if (thread_index() % a.head_dim == 0) a.lse[row] = state.log_sum_exp();
}
