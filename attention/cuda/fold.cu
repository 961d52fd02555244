// Merges the splits of the keys, in order. A block owns a row, and a thread a channel.
#include "grid.cuh"

KERNEL __launch_bounds__(THREADS) fold(const PlanArgs p) {
  follow_previous_kernel();
  const AttendArgs& a = p.call;
  unsigned pair = blockIdx.x / (unsigned)p.rows, heads = a.store.n_kv_heads;
  int row = blockIdx.x % (unsigned)p.rows, width = 2 + a.store.value_dim;
  Block b = {((const Line*)a.sequences)[pair / heads], (int)(pair / heads), (int)(pair % heads)};
  if (row >= rows_of(p, b.line)) return;
  for (int d = threadIdx.x; d < a.store.value_dim; d += THREADS) {
    Softmax state;
    float weighted = 0;
    _Pragma("unroll 8") for (int split = 0; split < p.splits; ++split) {
      const float* part = p.parts + ((pair * p.splits + split) * p.rows + row) * width;
      state.fold(part[0], part[1], part[2 + d], weighted);
    }
    Writer(a, b, row, state, d == 0)(d, weighted);
  }
}
