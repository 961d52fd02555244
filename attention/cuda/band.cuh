// A band of 16 rows that one warp keeps in tensor-core fragments: from a tile's scores to its terms, and from the
// weighted sums to the output. Lane 4g + t has rows g and g + 8, and columns 2t and 2t + 1 of each eight.
//
// Unless scores are ADJUSTED, by a soft cap, ALiBi, a mask or a scale that is not positive, they stay unscaled
// until the end, and the scale goes into the exponent's factor.
//
// The weighted sums of a wide head would not fit in a warp's registers. SLICES warps then share a band, and each has
// a slice of the channels, of the keys as of the values.
#pragma once
#include "fetch.cuh"

constexpr int KEY_SLICE = DIM / SLICES, VALUE_SLICE = VALUE_DIM / SLICES;

DEVICE int slice_of_warp() { return threadIdx.x / 32 % SLICES; }

using Scores = float[KEYS / 8][4];
using Weighted = float[VALUE_SLICE / 8][4];

// A lane's scores of one row: number i is that of key 8 (i / 2) + 2t + i % 2.
using Row = float[KEYS / 4];

DEVICE int key_of(int i, int lane) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }

// The channel in column n of weighted fragment f. For int8 values, even and odd channels form two fragments.
DEVICE int output_channel(int f, int n) { return slice_of_warp() * VALUE_SLICE + (INT8 ? f / 2 * 16 + 2 * n + f % 2 : 8 * f + n); }

DEVICE void restore_keys(Row& x, const u16* q, const TileMeta& meta, int lane) {
  UNROLL for (int i = 0; i < KEYS / 4; ++i) {
    x[i] *= meta[K_SCALE][key_of(i, lane)];
    UNROLL for (int word = OUTLIERS; word < V_SCALE; ++word) {
      const Outlier<DIM> outlier = {meta[word][key_of(i, lane)]};
      x[i] = fmaf(widen(q[q_column(outlier.channel())], DTYPE), outlier.value(), x[i]);
    }
  }
}

DEVICE void hide_and_adjust(Row& x, const AttendArgs& a, const Block& b, int row, int base, int lane) {
  Query q = query_in(a, b, row);
  Keys keys = visible(a, b.line, q.token);
  int first = base + key_of(0, lane);  // counted from the lane's first key, the others are constants
  int lo = greater(keys.lo, b.keys.lo) - first, hi = row < b.rows ? lesser(keys.hi, b.keys.hi) - first : 0;
  UNROLL for (int i = 0; i < KEYS / 4; ++i) {
    int key = key_of(i, 0);
    x[i] = key < lo || key >= hi ? -INFINITE : ADJUSTED ? adjusted(a.scoring, b, q, first + key, x[i] * a.scoring.scale) : x[i];
  }
}

struct Band {
  Softmax states[2];  // each of a row's four lanes keeps a sum of its own until the end
  float decays[2];    // by which the weighted sums must shrink before the last tile's are added
  Weighted weighted = {};

  // Replaces the scores of the tile from key `base` with their terms. `at_edge` says that a row may not see it all.
  // An int8 cache needs the band's `queries`, as shared memory has them, and the tile's `meta`.
  __device__ __forceinline__ void exponentiate(Scores& scores, const AttendArgs& a, const Block& b, int first_row, int base, bool at_edge,
                                               const QueryRow* queries = nullptr, const TileMeta* meta = nullptr) {
    int lane = threadIdx.x % 32;
    float to_bits = ADJUSTED ? LOG2_E : a.scoring.scale * LOG2_E;
    Row x[2];
    UNROLL for (int i = 0; i < KEYS / 2; ++i) x[i / 2 % 2][i / 4 * 2 + i % 2] = scores[i / 4][i % 4];
    if (INT8) UNROLL for (int r = 0; r < 2; ++r) restore_keys(x[r], queries[8 * r + lane / 4], *meta, lane);
    if (ADJUSTED || at_edge) UNROLL for (int r = 0; r < 2; ++r) hide_and_adjust(x[r], a, b, opaque(first_row + 8 * r + lane / 4), base, lane);
    UNROLL for (int r = 0; r < 2; ++r) {
      float largest[2] = {-INFINITE, -INFINITE}, sums[2] = {};  // two chains, so that neither waits for itself
      UNROLL for (int i = 0; i < KEYS / 4; ++i) largest[i % 2] = fmaxf(largest[i % 2], x[r][i]);
      decays[r] = states[r].raise(lanes_max<4>(fmaxf(largest[0], largest[1])), to_bits);
      float shift = shift_for(states[r].largest);
      UNROLL for (int i = 0; i < KEYS / 4; ++i) sums[i % 2] += x[r][i] = term(x[r][i], shift, to_bits);
      states[r].sum += sums[0] + sums[1];
      // A value's scale goes into its term, times 127 until the end, or small ones would underflow float16.
      if (INT8) UNROLL for (int i = 0; i < KEYS / 4; ++i) x[r][i] *= 127.f * (*meta)[V_SCALE][key_of(i, lane)];
    }
    UNROLL for (int i = 0; i < KEYS / 2; ++i) scores[i / 4][i % 4] = x[i / 2 % 2][i / 4 * 2 + i % 2];
  }

  __device__ __forceinline__ void shrink() {
    UNROLL for (int i = 0; i < VALUE_SLICE / 2; ++i) weighted[i / 4][i % 4] *= decays[i / 2 % 2];
  }

  // The state of row g + 8r after its last tile. Its weighted sums still lack VALUE_GAIN.
  static constexpr float VALUE_GAIN = INT8 ? 1.f / 127 : 1.f;

  __device__ __forceinline__ Softmax final_state(const AttendArgs& a, int r) const {
    return {ADJUSTED ? states[r].largest : states[r].largest * a.scoring.scale, lanes_sum<4>(states[r].sum)};
  }

  // Writes the band's rows. They go out 8 bytes a lane, through shared memory that only this warp uses, where
  // channels d and d + 1 of a row lie at `staged(row, d)`.
  template <typename Staged>
  __device__ __forceinline__ void write(const AttendArgs& a, const Block& b, int first_row, Staged staged) const {
    int lane = threadIdx.x % 32, value_dim = a.store.value_dim;
    __syncwarp();
    UNROLL for (int r = 0; r < 2; ++r) {
      int row = first_row + 8 * r + lane / 4;
      Softmax state = final_state(a, r);
      if (row >= b.rows) continue;
      Writer writer(a, b, row, state, lane % 4 == 0 && slice_of_warp() == 0);
      writer.gain *= VALUE_GAIN;
      if (b.parts) {
        writer.dtype = F32;  // as it already is, but now the compiler knows
        UNROLL for (int i = 0; i < VALUE_SLICE / 4; ++i) writer(output_channel(i / 2, lane % 4 * 2 + i % 2), weighted[i / 2][2 * r + i % 2]);
        continue;
      }
      UNROLL for (int i = 0; i < VALUE_SLICE / 8; ++i) {
        int f = INT8 ? i / 2 * 2 : i, n = INT8 ? i % 2 : 0;  // the fragment and column of the first of two channels
        float low = weighted[f][2 * r + n], high = INT8 ? weighted[f + 1][2 * r + n] : weighted[f][2 * r + 1];
        *staged(row, output_channel(f, lane % 4 * 2 + n)) = pack_pair<BFLOAT>(low * writer.gain, high * writer.gain);
      }
    }
    if (b.parts) return;
    __syncwarp();
    bool in_quads = moves_in_quads(a.out, value_dim);
    _Pragma("unroll 4") for (int i = 4 * lane; i < 16 * VALUE_SLICE; i += 4 * 32) {
      int row = first_row + i / VALUE_SLICE, d = slice_of_warp() * VALUE_SLICE + i % VALUE_SLICE;
      if (row >= b.rows || d >= value_dim) continue;
      Query q = query_in(a, b, row);
      u8* target = head_at(a.out, b.index, b.line.start + q.token, q.head) + d * a.out.dim_stride;
      if (in_quads) *(uint2*)target = *(const uint2*)staged(row, d);
      else ROLLED for (int j = 0; j < 4 && d + j < value_dim; ++j) *(u16*)(target + j * a.out.dim_stride) = ((const u16*)staged(row, d))[j];
    }
  }
};

// Two score fragments have the shape of one A fragment: that of the 16 keys from `key`.
DEVICE void pack_terms(unsigned (&fragment)[4], const Scores& terms, int key) {
  UNROLL for (int i = 0; i < 4; ++i) {
    const float* pair = terms[key / 8 + i / 2] + i % 2 * 2;
    fragment[i] = pack_pair<BFLOAT>(pair[0], pair[1]);
  }
}
