// A norm fused into the product: every block normalises the few rows of x for itself, into shared memory. That
// costs less than a kernel of its own, which the product would have to wait for.
//
// Rows, the norm's weight and its bias are contiguous and aligned to four elements, which divide k.
#pragma once
#include "quads.cuh"

constexpr int NORM_RUN = 4;  // the quads that a thread has in flight

// The warps that share a row.
struct RowTeam {
  int row, rank, threads;

  __device__ __forceinline__ RowTeam(int m) {
    threads = THREADS >> (m > 4 ? 3 : m > 2 ? 2 : m > 1 ? 1 : 0);
    row = threadIdx.x / threads;
    rank = threadIdx.x % threads;
  }

  // `warp_sums` has a float for each warp, which nothing else uses.
  __device__ __forceinline__ float sum(float value, float* warp_sums) const {
    value = lanes_sum(value);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < threads / 32; ++warp) total += warp_sums[row * threads / 32 + warp];
    return total;
  }
};

// A thread's quads of a row from column `first`; past the end, the last again.
DEVICE void load_run(Quad (&run)[NORM_RUN], const Matrix& m, int row, int first, int k, const RowTeam& team) {
  load_quads(run, m.dtype, [&](int i) { return element_at(m, row, lesser(first + 4 * i * team.threads, k - 4)); });
}

DEVICE void prefetch_norm(const InputNorm& norm, int k) {
  if (norm.weight.data) prefetch(norm.weight.data, k * item_size(norm.weight.dtype) / 16 * 16);
  if (norm.bias.data) prefetch(norm.bias.data, k * item_size(norm.bias.dtype) / 16 * 16);
}

// Writes rows of DTYPE, `stride` bytes apart, with zeros from k up to `padded_k`.
DEVICE void normalise(const InputNorm& norm, int m, int k, int padded_k, u8* target, int stride, float* warp_sums) {
  const RowTeam team(m);
  Matrix rows = norm.rows;
  rows.dtype = F32;  // as it already is, but now the compiler knows
  int row = lesser(team.row, m - 1), start = 4 * team.rank, step = 4 * NORM_RUN * team.threads;

  // The first run, which is all of most rows, stays in registers, and its weights arrive with it.
  Quad x[NORM_RUN], gains[NORM_RUN];
  load_run(x, rows, row, start, k, team);
  if (norm.weight.data) load_run(gains, norm.weight, 0, start, k, team);

  auto mean_of = [&](float* scratch, float centre, bool squared) {
    float sum = 0;
    auto term = [&](float value) { return squared ? (value - centre) * (value - centre) : value; };
    auto add = [&](const Quad (&run)[NORM_RUN], int first) {
      UNROLL for (int i = 0; i < NORM_RUN; ++i)
        if (first + 4 * i * team.threads < k) sum += (term(run[i][0]) + term(run[i][1])) + (term(run[i][2]) + term(run[i][3]));
    };
    add(x, start);
    ROLLED for (int first = start + step; first < k; first += step) {
      Quad later[NORM_RUN];
      load_run(later, rows, row, first, k, team);
      add(later, first);
    }
    return team.sum(sum, scratch) / k;
  };
  float centre = norm.centred ? mean_of(warp_sums + THREADS / 32, 0.f, false) : 0.f;
  float spread = mean_of(warp_sums, centre, true) + norm.eps;
  float gain = spread < INFINITE ? rsqrtf(spread) : NOT_A_NUMBER;
  if (team.row >= m) return;

  ROLLED for (int first = start; first < padded_k; first += step) {
    if (first > start) {
      load_run(x, rows, row, first, k, team);
      if (norm.weight.data) load_run(gains, norm.weight, 0, first, k, team);
    }
    UNROLL for (int i = 0; i < 4 * NORM_RUN; ++i) {
      float& y = x[i / 4][i % 4];
      y = (y - centre) * gain;
      if (norm.weight.data) y *= gains[i / 4][i % 4];
    }
    if (norm.bias.data) {
      load_run(gains, norm.bias, 0, first, k, team);
      UNROLL for (int i = 0; i < 4 * NORM_RUN; ++i) x[i / 4][i % 4] += gains[i / 4][i % 4];
    }
    UNROLL for (int i = 0; i < NORM_RUN; ++i) {
      int col = first + 4 * i * team.threads;
      UNROLL for (int j = 0; j < 4; ++j) x[i][j] = col < k ? x[i][j] : 0.f;
      if (col < padded_k) store_quad(target + row * stride + 2 * col, DTYPE, x[i]);
    }
  }
}
