// Adds each token's rows from its experts, by their gates. A thread owns an output.
#include "args.cuh"

KERNEL __launch_bounds__(THREADS) mix(const MixArgs a) {
  follow_previous_kernel();
  i64 token = thread_index() / a.width, col = thread_index() % a.width;
  if (token >= a.tokens) return;
  constexpr int AT_ONCE = 8;
  float sum = 0;
  for (i64 first = 0; first < a.top; first += AT_ONCE) {
    auto slot = [&](int i) { return lesser(first + i, a.top - 1); };
    float values[AT_ONCE], gates[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) values[i] = a.rows[(token * a.top + slot(i)) * a.width + col];
    load_floats(gates, a.gates.dtype, [&](int i) { return element_at(a.gates, token, slot(i)); });
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      if (first + i < a.top) sum = fmaf(gates[i], values[i], sum);
  }
  store(a.out, token, col, a.residual.data ? sum + load(a.residual, token, col) : sum);
}
