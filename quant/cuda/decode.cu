// Rows of a weight of type CODE, in any layout, as floats: dequantize and embedding. A thread owns an element.
#include "args.cuh"

constexpr int BITS = CODE == I4 ? 4 : CODE == I8 ? 8 : CODE == F32 ? 32 : 16;

DEVICE float element(const DecodeArgs& a, i64 row, i64 col) {
  const Packed& w = a.weight;
  unsigned bits = element_bits(w.data, a.at.rows[row] + a.at.cols[col], BITS);
  if (BITS > 8) return CODE == F32 ? __uint_as_float(bits) : widen(bits, CODE);
  constexpr int BIAS = BITS == 4 ? 8 : 128;
  float code = (int)(a.at.biased ? bits : bits ^ BIAS) - BIAS;
  return a.scaled ? code * w.scales[(row / PANEL * w.groups + col / w.group) * PANEL + row % PANEL] : code;
}

KERNEL __launch_bounds__(THREADS) decode(const DecodeArgs a) {
  i64 index = thread_index() / a.weight.k, col = thread_index() % a.weight.k;
  if (index >= a.rows) return;
  i64 row = !a.ids ? index : a.caller_id_bytes == 8 ? ((const i64*)a.ids)[index] : a.ids[index];
  bool known = row >= 0 && row < a.weight.n;
  float value = known ? element(a, row, col) : row < 0 && !a.caller_id_bytes ? 0.f : NOT_A_NUMBER;
  store(a.out, index, col, a.add ? value + load(a.out, index, col) : value);
}
