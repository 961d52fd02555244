// RMS and layer norm. A block owns one section of a row. As on the CPU, statistics are summed in float64.
#include "args.cuh"

constexpr int AT_ONCE = THREADS == 64 ? 4 : 8;

// A thread's next elements of the section at `col`, from its `first`; past the end, the last again.
DEVICE void load_run(float (&values)[AT_ONCE], const NormArgs& a, const Matrix& m, i64 row, i64 col, i64 first) {
  const u8* at = element_at(m, row, col + first);
  int last = lesser(a.width - 1 - first, (i64)AT_ONCE * THREADS);
  load_floats(values, m.dtype, [&](int i) { return at + lesser(i * THREADS, last) * m.col_stride; });
}

DEVICE double mean(const NormArgs& a, i64 row, i64 col, float centre, bool squared) {
  double sum = 0;
  for (i64 first = threadIdx.x; first < a.width; first += AT_ONCE * THREADS) {
    float values[AT_ONCE];
    load_run(values, a, a.x, row, col, first);
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      double x = choose(first + i * THREADS < a.width, values[i] - centre, 0.f);
      sum += squared ? x * x : x;
    }
  }
  return across_warps(lanes_sum(sum), [](double x, double y) { return x + y; }) / a.width;
}

KERNEL __launch_bounds__(THREADS, 2) norm_rows(const NormArgs a) {
  follow_previous_kernel();
  i64 target = blockIdx.x / (unsigned)a.sections, col = blockIdx.x % (unsigned)a.sections * a.width;
  i64 row = a.picks ? a.picks[target] : target;
  float centre = a.kind == LAYER ? (float)mean(a, row, col, 0.f, false) : 0.f, gain = 1;
  if (a.kind != COPY) {
    double spread = mean(a, row, col, centre, true) + a.eps;
    gain = spread == 0 ? 0.f : (float)rsqrt(spread);
  }
  for (i64 first = threadIdx.x; first < a.width; first += AT_ONCE * THREADS) {
    float y[AT_ONCE], given[AT_ONCE];
    load_run(y, a, a.x, row, col, first);
    UNROLL for (int i = 0; i < AT_ONCE; ++i) y[i] = (y[i] - centre) * gain;
    if (a.weight.data) {
      load_run(given, a, a.weight, 0, 0, first);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) y[i] *= given[i];
    }
    if (a.bias.data) {
      load_run(given, a, a.bias, 0, 0, first);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) y[i] += given[i];
    }
    if (a.residual.data) {
      load_run(given, a, a.residual, target, col, first);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) y[i] += given[i];
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      if (first + i * THREADS < a.width) store(a.out, target, col + first + i * THREADS, y[i]);
  }
}
