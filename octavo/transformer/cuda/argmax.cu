// The greedy token of each row of logits. A block owns a row.
#include "args.cuh"

KERNEL __launch_bounds__(THREADS) argmax(const ArgmaxArgs a) {
  const float* x = a.x + blockIdx.x * a.width;
  float peak = -INFINITE;
  int index = 0;
  _Pragma("unroll 8") for (int i = threadIdx.x; i < a.width; i += THREADS) {
    float value = x[i] == x[i] ? x[i] : INFINITE;
    if (value > peak) peak = value, index = i;
  }
  float best = across_warps(lanes_max(peak), greater<float>);
  index = -across_warps(lanes_max(peak == best ? -index : -(int)a.width), greater<int>);
  if (threadIdx.x == 0) a.out[blockIdx.x] = fabsf(best) < INFINITE ? index : -1;
}
