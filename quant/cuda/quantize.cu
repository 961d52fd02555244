// Scales and codes. Half a warp owns a group, and mirrors the CPU's 16 lanes operation for operation, so
// that both back ends choose the same bits. Every loop that holds a shuffle is as long in both halves.
#include "args.cuh"

struct Group {
  i64 row, start, count;
  int lane;
};

DEVICE float element(const QuantizeArgs& a, const Group& g, i64 i) {
  return i < g.count ? load(a.w, g.row, g.start + i) : 0.f;
}

// The value of largest magnitude, the positive one of a tie; NaN if any is not finite.
DEVICE float find_extreme(const QuantizeArgs& a, const Group& g) {
  int largest = 0;
  float highest = 0;
  for (i64 i = g.lane; i < g.count; i += PANEL) {
    float w = element(a, g, i);
    largest = greater(largest, magnitude_bits(w));
    highest = greater(highest, w);
  }
  float magnitude = __uint_as_float(lanes_max<PANEL>(largest));
  highest = lanes_max<PANEL>(highest);
  return !(magnitude < INFINITE) ? NOT_A_NUMBER : highest == magnitude ? magnitude : -magnitude;
}

// The least-squares scale of the trial codes q that fit best: those with the largest (u.q)^2 / q.q.
DEVICE float search_scale(const QuantizeArgs& a, const Group& g, float extreme, float top) {
  float best = 0, fit = 0;
  for (int trial = 0; trial < a.n_trials; ++trial) {
    float uq = 0, qq = 0;
    for (i64 i = g.lane; i < g.count; i += PANEL) {
      float u = element(a, g, i) / extreme, q = rintf(lesser(greater(u * a.trials[trial], -top - 1), top));
      uq += u * q;
      qq += q * q;
    }
    float dot = lanes_sum<PANEL>(uq), ratio = dot / lanes_sum<PANEL>(qq);
    if (dot * ratio > fit) best = ratio, fit = dot * ratio;
  }
  return extreme * best;
}

DEVICE int code_of(const QuantizeArgs& a, float w, float scale, float top) {
  if (fabsf(scale) > 0) return (int)roundf(lesser(greater(w / scale, -top - (a.rule == SEARCH)), top));
  return a.rule != PADDLE ? 0 : w < 0 || a.bits == 4 ? -top : top;
}

KERNEL __launch_bounds__(THREADS) quantize(const QuantizeArgs a) {
  i64 index = thread_index() / PANEL, row = index / a.groups, start = index % a.groups * a.group;
  Group g{row, start, row < a.n ? lesser(a.group, a.k - start) : 0, (int)(threadIdx.x % PANEL)};
  float top = (1 << (a.bits - 1)) - 1, extreme = find_extreme(a, g), scale = fabsf(extreme) / top;
  if (a.rule == SEARCH) {
    float found = search_scale(a, g, extreme, top);
    if (fabsf(extreme) > 0) scale = found;
  }
  if (a.scale_dtype != F32) scale = widen(narrow(scale, a.scale_dtype), a.scale_dtype);
  if (g.count > 0 && g.lane == 0) a.scales[index] = scale;
  for (i64 i = g.lane; i < g.count; i += PANEL)
    a.codes[row * a.k + start + i] = fabsf(scale) < INFINITE ? code_of(a, element(a, g, i), scale, top) : 0;
}
