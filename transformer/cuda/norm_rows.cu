// RMS and layer norm. A block owns one section of a row. As on the CPU, statistics are summed in float64.
#include "args.cuh"

DEVICE double mean(const NormArgs& a, i64 row, i64 col, float centre, bool squared) {
  double sum = 0;
  for (i64 i = threadIdx.x; i < a.width; i += THREADS) {
    double x = load(a.x, row, col + i) - centre;
    sum += squared ? x * x : x;
  }
  return across_warps(lanes_sum(sum), [](double x, double y) { return x + y; }) / a.width;
}

KERNEL __launch_bounds__(THREADS) norm_rows(const NormArgs a) {
  i64 target = blockIdx.x / (unsigned)a.sections, col = blockIdx.x % (unsigned)a.sections * a.width;
  i64 row = a.picks ? a.picks[target] : target;
  float centre = a.kind == LAYER ? (float)mean(a, row, col, 0.f, false) : 0.f, gain = 1;
  if (a.kind != COPY) {
    double spread = mean(a, row, col, centre, true) + a.eps;
    gain = spread == 0 ? 0.f : (float)rsqrt(spread);
  }
  for (i64 i = threadIdx.x; i < a.width; i += THREADS) {
    float y = (load(a.x, row, col + i) - centre) * gain;
    if (a.weight.data) y *= load(a.weight, 0, i);
    if (a.bias.data) y += load(a.bias, 0, i);
    store(a.out, target, col + i, y);
  }
}
