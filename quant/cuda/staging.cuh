// Making a row of x into what a product multiplies: normalised, gathered, scaled, rotated and rounded, in one go.
//
// A kernel of its own does it for many rows. With few, every block of the product does it for itself, into shared
// memory: that costs less than a kernel which the product would have to wait for.
//
// A `rescaled` row is divided by a power of two that brings its largest element just below 2^12. Rotated, it is
// then below 2^15, so float16 holds any row without overflow, and to 11 bits down to 2^-25 of that element.
#pragma once
#include "rotation.cuh"

enum NormKind { NO_NORM, RMS_NORM, LAYER_NORM };

struct InputNorm {
  i64 kind;
  Matrix weight, bias;
  alignas(8) float eps;
};

struct Input {
  Matrix rows;
  i64 width;     // of the rows
  i64 k;         // stored columns
  int* columns;  // as in `Packed`
  i64 rotated, rescaled;
  InputNorm norm;
};

// Unless a build GATHERS, there are no `columns`, and the rows, the norm's weight and its bias are contiguous and
// aligned to four elements, which divide k.
#ifndef GATHERS
#define GATHERS 0
#endif

constexpr int QUADS = GATHERS ? 1 : 4;          // that a thread has in flight
constexpr int TEAM_SCRATCH = 3 * THREADS / 32;  // floats: one for each warp in each of a row's three reductions

using Quads = Quad[QUADS];

// The warps that share a row, when a block has `rows` of them.
struct RowTeam {
  int row, rank, threads;

  __device__ __forceinline__ RowTeam(int rows) {
    threads = THREADS >> (rows > 4 ? 3 : rows > 2 ? 2 : rows > 1 ? 1 : 0);
    row = threadIdx.x / threads;
    rank = threadIdx.x % threads;
  }

  // The team covers `step` columns at a time. This is where a thread's i-th quad of them starts.
  __device__ __forceinline__ int column(int first, int i) const { return first + 4 * (rank + i * threads); }
  __device__ __forceinline__ int step() const { return 4 * QUADS * threads; }

  // Combines what each warp has reduced. `scratch` has a float for each warp, which nothing else uses.
  template <typename Combine>
  __device__ __forceinline__ float reduce(float value, float* scratch, Combine combine) const {
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = value;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < threads / 32; ++warp) total = combine(total, scratch[row * threads / 32 + warp]);
    return total;
  }
};

struct RowReader {
  const Input& in;
  i64 row;
  const RowTeam& team;
  float centre = 0, gain = 1;

  // A thread's quads from column `first` of `count`; past the end, the last again.
  __device__ __forceinline__ void load(Quads& quads, const Matrix& m, int first, int count, const int* columns) const {
    if constexpr (GATHERS) {
      int cols[4 * QUADS];
      UNROLL for (int i = 0; i < 4 * QUADS; ++i) cols[i] = lesser(team.column(first, i / 4) + i % 4, count - 1);
      if (columns) UNROLL for (int i = 0; i < 4 * QUADS; ++i) cols[i] = greater(columns[cols[i]], 0);
      float values[4 * QUADS];
      load_floats(values, m.dtype, [&](int i) { return element_at(m, row, cols[i]); });
      UNROLL for (int i = 0; i < 4 * QUADS; ++i) quads[i / 4][i % 4] = values[i];
    } else {
      load_quads(quads, m.dtype, [&](int i) { return element_at(m, row, lesser(team.column(first, i), count - 4)); });
    }
  }

  __device__ __forceinline__ void load(Quads& x, Quads& gains, int first) const {
    load(x, in.rows, first, in.k, in.columns);
    if (in.norm.weight.data) load(gains, in.norm.weight, first, in.k, in.columns);
  }

  // The mean of the row, or of its squares about the centre. `x` is what `load` gave from column 0.
  __device__ __forceinline__ float mean(const Quads& x, bool squared, float* scratch) const {
    Matrix rows = in.rows;
    rows.dtype = F32;  // as it already is under a norm, but now the compiler knows
    int width = in.width;
    float sum = 0;
    auto add = [&](const Quads& quads, int first) {
      UNROLL for (int i = 0; i < QUADS; ++i) {
        int col = team.column(first, i);
        auto term = [&](int j) {
          float value = quads[i][j] - centre;
          return GATHERS && col + j >= width ? 0.f : squared ? value * value : value;
        };
        if (col < width) sum += (term(0) + term(1)) + (term(2) + term(3));
      }
    };
    if (!GATHERS) add(x, 0);
    ROLLED for (int first = GATHERS ? 0 : team.step(); first < width; first += team.step()) {
      Quads later;
      load(later, rows, first, width, nullptr);
      add(later, first);
    }
    return team.reduce(lanes_sum(sum), scratch, [](float a, float b) { return a + b; }) / width;
  }

  __device__ __forceinline__ void measure(const Quads& x, float* scratch) {
    if (in.norm.kind == LAYER_NORM) centre = mean(x, false, scratch + THREADS / 32);
    float spread = mean(x, true, scratch) + in.norm.eps;
    gain = spread < INFINITE ? rsqrtf(spread) : NOT_A_NUMBER;
  }

  // Applies any norm to what `load` gave, and puts zeros where no column of x is met.
  __device__ __forceinline__ void normalise(Quads& x, Quads& gains, int first) const {
    if (in.norm.kind) UNROLL for (int i = 0; i < 4 * QUADS; ++i) x[i / 4][i % 4] = (x[i / 4][i % 4] - centre) * gain;
    if (in.norm.weight.data) UNROLL for (int i = 0; i < 4 * QUADS; ++i) x[i / 4][i % 4] *= gains[i / 4][i % 4];
    if (in.norm.bias.data) {
      load(gains, in.norm.bias, first, in.k, in.columns);
      UNROLL for (int i = 0; i < 4 * QUADS; ++i) x[i / 4][i % 4] += gains[i / 4][i % 4];
    }
    UNROLL for (int i = 0; i < 4 * QUADS; ++i) {
      int col = team.column(first, i / 4) + (GATHERS ? i % 4 : 0);
      if (col >= (int)in.k || (GATHERS && in.columns && in.columns[col] < 0)) x[i / 4][i % 4] = 0;
    }
  }

  // The biased exponent of the row's largest element. `x` is its normalised start.
  __device__ __forceinline__ int top_exponent(const Quads& x, float* scratch) const {
    float largest = 0;
    auto meet = [&](const Quads& quads) { UNROLL for (int i = 0; i < 4 * QUADS; ++i) largest = fmaxf(largest, fabsf(quads[i / 4][i % 4])); };
    meet(x);
    ROLLED for (int first = team.step(); first < (int)in.k; first += team.step()) {
      Quads later, gains;
      load(later, gains, first);
      normalise(later, gains, first);
      meet(later);
    }
    return __float_as_uint(team.reduce(lanes_max(largest), scratch, [](float a, float b) { return fmaxf(a, b); })) >> 23;
  }
};

DEVICE void prefetch_norm(const Input& in) {
  const InputNorm& norm = in.norm;
  if (norm.weight.data) prefetch(norm.weight.data, in.k * item_size(norm.weight.dtype) / 16 * 16);
  if (norm.bias.data) prefetch(norm.bias.data, in.k * item_size(norm.bias.dtype) / 16 * 16);
}

// Writes one row as `dtype`, with zeros from k up to `padded_k`, and returns what it was divided by. Every thread of
// the block calls it; a team with no row of its own repeats another's, and has no `target`.
DEVICE float stage_row(const Input& in, i64 row, const RowTeam& team, u8* target, int dtype, int padded_k, float* scratch) {
  RowReader reader{in, row, team};
  Quads x, gains;  // the first step, which is all of most rows, stays in registers
  reader.load(x, gains, 0);
  if (in.norm.kind) reader.measure(x, scratch);
  reader.normalise(x, gains, 0);
  int exponent = in.rescaled ? greater(reader.top_exponent(x, scratch + 2 * THREADS / 32) - 11, 1) : 127;
  float inverse = __uint_as_float((254 - exponent) << 23);

  ROLLED for (int first = 0; target && first < padded_k; first += team.step()) {
    if (first) {
      reader.load(x, gains, first);
      reader.normalise(x, gains, first);
    }
    if (in.rescaled) UNROLL for (int i = 0; i < 4 * QUADS; ++i) x[i / 4][i % 4] *= inverse;
    if (in.rotated) UNROLL for (int i = 0; i < QUADS; ++i) rotate_quad(x[i], team.column(first, i), (int)in.k, false);
    UNROLL for (int i = 0; i < QUADS; ++i)
      if (int col = team.column(first, i); col < padded_k) store_quad(target + col * item_size(dtype), dtype, x[i]);
  }
  return __uint_as_float(exponent << 23);
}
