// What the tensor-core products share: bringing scales into a stage, and multiplying one tile of it.
//
// Scales and offsets reach shared memory as they are stored. A build that is not GENERAL knows only float scales
// on groups of 32 or more. A GENERAL one decides the format as it runs: each lane decodes the factors of one row,
// and shuffles hand them to the lanes that need them, so the decisions cost a warp the same for two panels as for one.
#pragma once
#include "fragments.cuh"

using StagedScaling = u8[SCALING_BYTES];  // of one panel

DEVICE int first_byte(int tile, int span_bits, int entry_size) { return (tile * TILE_K >> span_bits) * entry_size; }

// A plane, and right after it in the stage any second level of it: the `part`-th 16 bytes of what the stage that
// starts at `tile` needs. Groups past the last get zeros.
DEVICE void fetch_levels(const Plane& plane, const Plane& blocks, u8* target, const u8* panel, int tile, int part) {
  int offset = 16 * part, first_size = plane.staged_size;
  bool second = GENERAL && offset >= first_size;
  int from = second ? first_byte(tile, BLOCK_BITS, 2 * PANEL) + offset - first_size : first_byte(tile, plane.span_bits, plane.entry_size) + offset;
  bool valid = from < (int)(second ? blocks.size : plane.size);
  int at = !GENERAL ? 0 : second ? blocks.at : plane.at;
  if (offset < first_size + (GENERAL ? (int)blocks.staged_size : 0)) copy_async(target + offset, panel + (unsigned)(valid ? at + from : 0), valid);
}

DEVICE void fetch_scaling(const ProductArgs& a, StagedScaling& staged, const u8* panel, int tile, int part) {
  if (GENERAL) part = opaque(part);
  if (SCALED) fetch_levels(a.scales, a.block_scales, staged, panel, tile, part);
  if (GENERAL && (int)a.offsets.size) fetch_levels(a.offsets, a.block_offsets, staged + (int)a.offsets.staged_at, panel, tile, part);
}

DEVICE void prefetch_scaling(const ProductArgs& a, const u8* panel, int tile) {
  auto ask = [&](const Plane& plane) {
    int from = first_byte(tile, plane.span_bits, plane.entry_size);
    if (plane.size) prefetch(panel + plane.at + from, lesser((int)plane.staged_size, (int)plane.size - from));
  };
  if (SCALED) ask(a.scales);
  if (GENERAL) ask(a.block_scales), ask(a.offsets), ask(a.block_offsets);
}

// The float scales of rows g and g + 8 of N / 2 panels, in the stage's `group`-th group.
template <int N>
DEVICE void read_lane_scales(float (&scales)[N], const ProductArgs& a, const StagedScaling* panels, int group) {
  int row = threadIdx.x % 32 / 4;
  if (SCALED) read_entries<false>(scales, 0, a.weight.scaling.scale_dtype, [&](int i) { return Place{panels[i / 2], group, 0, row + i % 2 * 8}; });
}

// The scales and intercepts of one tile of two panels, whose runs of SPAN columns each lie in one group.
template <int SPAN>
struct TileFactors {
  static constexpr int RUNS = TILE_K / SPAN;
  Factors<RUNS> spread;  // GENERAL: lane l has row l % 16 of panel l / 16
  float own[RUNS][4];    // otherwise

  __device__ __forceinline__ TileFactors(const ProductArgs& a, const StagedScaling* panels, int tile) {
    int lane = threadIdx.x % 32, first_group = SPAN < TILE_K ? tile * RUNS : tile * TILE_K >> (int)a.group_bits;
    if (!GENERAL) {
      UNROLL for (int run = 0; run < RUNS; ++run) read_lane_scales(own[run], a, panels, first_group + run);
      return;
    }
    Scaling staged = a.weight.scaling;
    staged.offsets_at = a.offsets.staged_at;
    staged.block_scales_at = a.block_scales.staged_at;
    staged.block_offsets_at = a.block_offsets.staged_at;
    spread.read(staged, [&](int i) {
      return Place{panels[lane / PANEL], first_group + i, tile * TILE_K >> BLOCK_BITS, lane % PANEL};
    });
  }

  // Both give rows g and g + 8 of each panel in turn.
  __device__ __forceinline__ void scales(int run, float (&values)[4]) const {
    UNROLL for (int i = 0; i < 4; ++i) values[i] = GENERAL ? hand_out(spread.scales[run], i) : own[run][i];
  }

  __device__ __forceinline__ void intercepts(const Scaling& s, int run, float (&values)[4]) const {
    UNROLL for (int i = 0; i < 4; ++i) values[i] = hand_out(spread.intercept(s, run), i);
  }

  DEVICE float hand_out(float value, int i) { return __shfl_sync(ALL_LANES, value, threadIdx.x % 32 / 4 + i * 8); }
};

// An mma takes columns from all of a half of the tile. So a group of 16 is multiplied with zeros in place of the
// other group's x, which lanes t = 0, 1 hold for the first and t = 2, 3 for the second.
template <int SPAN>
DEVICE uint4 only_in_run(uint4 x, int run) { return SPAN > 16 || threadIdx.x / 2 % 2 == run % 2 ? x : uint4{0, 0, 0, 0}; }

// Whether a warp that has only `tokens` can stop before its `octet`-th eight. The branch also keeps ptxas from
// running so far ahead that the pending sums spill.
template <int OCTETS>
DEVICE bool has_no_more(int octet, int tokens) {
  bool looks = GENERAL ? octet && (octet % 2 == 0 || OCTETS == 2) : SCALED && octet == 6;
  return looks && 8 * octet >= tokens;
}

// Adds each run's intercept times its sum of x. A product with ones puts those sums in the lanes that need them.
template <int SPAN, int OCTETS, typename Chunk>
DEVICE void add_intercepts(const ProductArgs& a, float (&totals)[2][OCTETS][4], const TileFactors<SPAN>& factors,
                           int tokens, Chunk x_chunk) {
  constexpr unsigned ONE = BFLOAT ? 0x3F803F80u : 0x3C003C00u;
  const unsigned ones[2][4] = {{ONE, ONE, ONE, ONE}, {ONE, ONE, ONE, ONE}};
  UNROLL for (int run = 0; run < TILE_K / SPAN; ++run) {
    float intercepts[4];
    factors.intercepts(a.weight.scaling, run, intercepts);
    UNROLL for (int i = 0; i < OCTETS; ++i) {
      if (has_no_more<OCTETS>(i, tokens)) break;
      float sums[4] = {};
      UNROLL for (int col = 0; col < SPAN; col += 32) multiply_half(sums, ones, only_in_run<SPAN>(x_chunk(i, (run * SPAN + col) / 32), run));
      UNROLL for (int p = 0; p < 2; ++p) add_scaled(totals[p][i], sums, intercepts[2 * p], intercepts[2 * p + 1]);
    }
  }
}

template <int SPAN, int OCTETS, int CHUNKS, typename Chunk>
DEVICE void accumulate_runs(const ProductArgs& a, float (&totals)[2][OCTETS][4], const uint4 (*weights)[CHUNKS],
                            const StagedScaling* scaling, int tile, int tokens, Chunk x_chunk) {
  constexpr int HALVES = SPAN == 64 ? 2 : 1, RUNS = SPAN == 16 ? 2 : 1;  // that are multiplied together
  Tile tiles[2];
  UNROLL for (int p = 0; p < 2; ++p) tiles[p] = load_tile<false>(weights[p] + tile * TILE_CHUNKS);
  const TileFactors<SPAN> factors(a, scaling, tile);
  UNROLL for (int first = 0; first < 2; first += HALVES) {
    unsigned fragments[2][HALVES][2][4];
    UNROLL for (int p = 0; p < 2; ++p)
      UNROLL for (int h = 0; h < HALVES; ++h) weight_fragments(a.weight, tiles[p], first + h, fragments[p][h]);
    float scales[RUNS][4];
    if (SCALED) UNROLL for (int run = 0; run < RUNS; ++run) factors.scales(first * RUNS + run, scales[run]);
    UNROLL for (int i = 0; i < OCTETS; ++i) {
      if (has_no_more<OCTETS>(i, tokens)) break;
      UNROLL for (int run = 0; run < RUNS; ++run) {
        float sums[2][4] = {};
        UNROLL for (int h = 0; h < HALVES; ++h) {
          uint4 x = only_in_run<SPAN>(x_chunk(i, first + h), run);
          UNROLL for (int p = 0; p < 2; ++p) multiply_half(SCALED ? sums[p] : totals[p][i], fragments[p][h], x);
        }
        if (SCALED) UNROLL for (int p = 0; p < 2; ++p) add_scaled(totals[p][i], sums[p], scales[run][2 * p], scales[run][2 * p + 1]);
      }
    }
  }
  // It reads x again, since keeping it would spill.
  if constexpr (GENERAL)
    if ((int)a.offsets.staged_at) add_intercepts(a, totals, factors, tokens, [&](int i, int half) { return x_chunk(opaque(0) + i, half); });
}

// The `tile`-th tile of a stage, for two panels. `x_chunk(octet, half)` is the lane's share of eight tokens.
template <int OCTETS, int CHUNKS, typename Chunk>
DEVICE void accumulate_tile(const ProductArgs& a, float (&totals)[2][OCTETS][4], const uint4 (*weights)[CHUNKS],
                            const StagedScaling* scaling, int tile, int tokens, Chunk x_chunk) {
  if constexpr (GENERAL)
    if ((int)a.group_bits == 4) return accumulate_runs<16>(a, totals, weights, scaling, tile, tokens, x_chunk);
  if constexpr (SCALED)
    if ((int)a.group_bits == 5) return accumulate_runs<32>(a, totals, weights, scaling, tile, tokens, x_chunk);
  accumulate_runs<64>(a, totals, weights, scaling, tile, tokens, x_chunk);
}

// Multiplies the sums of each of the warp's tokens by `scale_of(token)`.
template <int COUNT, int OCTETS, typename ScaleOf>
DEVICE void scale_tokens(float (&totals)[COUNT][OCTETS][4], ScaleOf scale_of) {
  UNROLL for (int i = 0; i < 2 * OCTETS; ++i) {
    float scale = scale_of(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
    UNROLL for (int p = 0; p < COUNT; ++p) totals[p][i / 2][i % 2] *= scale, totals[p][i / 2][i % 2 + 2] *= scale;
  }
}
