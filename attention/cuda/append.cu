// Rotates, encodes and stores new keys and values. A warp owns one head of every `turn`-th token.
#include "append.cuh"

struct AppendLaunch {
  AppendArgs call;
  i64 batch, turn;
};

KERNEL __launch_bounds__(THREADS, 1) append(const AppendLaunch launch) {
  follow_previous_kernel();
  const AppendArgs& a = launch.call;
  i64 task = thread_index() / 32, n_heads = a.store.n_kv_heads, index = task / n_heads / launch.turn;
  if (index >= launch.batch) return;
  const Line line = ((const Line*)a.sequences)[index];
  ROLLED for (int token = task / n_heads % launch.turn; token < line.fresh; token += launch.turn)
    append_head<CHANNELS>(a, line, index, token, task % n_heads);
}
