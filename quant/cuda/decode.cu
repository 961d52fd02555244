// Rows of a weight of type CODE, in any layout, as floats: dequantize and embedding. A thread owns four elements.
#include "rotation.cuh"
#include "scaling.cuh"

constexpr int BITS = bits_of(CODE);

// A float, or a signed code, or if the weight is to be scaled, that code's entry in any table.
DEVICE float value_at(const DecodeArgs& a, i64 row, i64 col) {
  const Packed& w = a.weight;
  unsigned bits = element_bits(w.data, a.at, row, col, BITS);
  if constexpr (BITS > 8) {
    return CODE == F32 ? __uint_as_float(bits) : widen(bits, CODE);
  } else {
    constexpr int BIAS = 1 << (BITS - 1) % 8;
    int biased = a.at.biased ? bits : bits ^ BIAS;
    if (CODE == T4 && a.scaled) return (signed char)((biased < 8 ? w.table_low : w.table_high) >> biased % 8 * 8);
    return biased - BIAS;
  }
}

// `col` is a multiple of 4, so the quad lies in one group.
DEVICE void scale_quad(Quad& x, const Packed& w, i64 row, i64 col) {
  const Place place{w.scaling.data + row / PANEL * w.scaling.panel_bytes, (int)(col / w.group), (int)(col >> BLOCK_BITS), (int)(row % PANEL)};
  Factors<1> factors;
  factors.read(w.scaling, [&](int) { return place; });
  UNROLL for (int i = 0; i < 4; ++i) x[i] = factors.element(w.scaling, 0, x[i]);
}

KERNEL __launch_bounds__(THREADS) decode(const DecodeArgs a) {
  const Packed& w = a.weight;
  const QuadOfGrid at(w.k);
  bool exists = at.row < a.rows && at.col < w.k;
  i64 row = !exists ? -1 : !a.ids ? at.row : a.caller_id_bytes == 8 ? ((const i64*)a.ids)[at.row] : a.ids[at.row];
  bool known = row >= 0 && row < w.n, scaled = BITS <= 8 && a.scaled;
  Quad x = {};
  if (known) {
    UNROLL for (int i = 0; i < 4; ++i) x[i] = value_at(a, row, lesser(at.col + i, w.k - 1));
    if (scaled) scale_quad(x, w, row, at.col);
  }
  if (scaled && w.rotated) rotate_quad(x, at.col, w.k, true);
  UNROLL for (int i = 0; i < 4; ++i) {
    if (!exists || at.col + i >= w.k) return;
    i64 col = a.scaled && w.columns ? w.columns[at.col + i] : at.col + i;
    float value = known ? x[i] : row < 0 && !a.caller_id_bytes ? 0.f : NOT_A_NUMBER;
    if (col >= 0) store(a.out, at.row, col, a.add ? value + load(a.out, at.row, col) : value);
  }
}
