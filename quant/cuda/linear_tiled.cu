// The product for many tokens, which the tensor cores limit.
//
// A block owns 128 output columns of TOKENS tokens, and each of its four warps 64 columns of half the tokens. In a
// GENERAL build, where decoding costs more, a warp has 32 columns of all the tokens, so that no two decode the same.
// Tiles of 64 along k come through a ring of cp.async stages. Weights are copied in fragment order, and x is swizzled
// so that the 16-byte loads of a quarter warp, two tokens by four chunks, cover all 32 banks.
#include "accumulate.cuh"

constexpr int STAGES = 3, PANELS = 8, WARP_PANELS = GENERAL ? 2 : 4;
constexpr int WARPS_ACROSS = PANELS / WARP_PANELS, OCTETS = TOKENS * WARPS_ACROSS / 32;  // of tokens, for a warp
constexpr int ROWS_AT_ONCE = ROUTED ? 4 : 2;  // of x, in the loop that copies them; with more, the taller tile spills
constexpr int SUMS_STRIDE = PANELS * PANEL + 4;  // spreads the four tokens of one store over the banks

struct Stage {
  uint4 x[TOKENS][8];
  uint4 weights[PANELS][TILE_CHUNKS];
  u8 scaling[PANELS][SCALING_BYTES];
};

static_assert(THREADS == 128 && STAGES * sizeof(Stage) <= SHARED_BYTES && TOKENS * SUMS_STRIDE * 4 <= SHARED_BYTES);

DEVICE int swizzled(int token, int chunk) { return chunk ^ token % 2 * 4; }

// The weight panel in slot `slot` of a block. Past the end it repeats the last, whose sums are dropped.
DEVICE i64 panel_in(const ProductArgs& a, int column_block, int slot) {
  i64 panel = (i64)column_block * PANELS + slot;
  if (a.paired) panel = (i64)column_block * (PANELS / 2) + slot % (PANELS / 2) + slot / (PANELS / 2) * (a.epilogue.width / PANEL);
  return lesser(panel, (a.weight.n - 1) / PANEL);
}

// A thread copies one chunk of every 16th token, and every 16th vector of one panel.
struct Loader {
  const u8 *x, *weights, *scaling;
  int tokens;  // from this thread's first to the end

  __device__ __forceinline__ void fetch(const ProductArgs& a, Stage& stage, int tile) const {
    int chunk = threadIdx.x % 8, token = threadIdx.x / 8, slot = threadIdx.x / 16, part = threadIdx.x % 16;
    bool within_k = tile * TILE_K + chunk * 8 < a.weight.k;
    const u8* row = x + tile * (2 * TILE_K);
    _Pragma("unroll ROWS_AT_ONCE") for (int i = 0; i < TOKENS; i += 16, row += 16 * a.x_stride) {
      bool valid = within_k && i < tokens;
      if (is_routed(a) && valid) row = a.x + x_row(a, token + i) * a.x_stride + tile * (2 * TILE_K) + 16 * chunk;
      copy_async(&stage.x[token + i][swizzled(token, chunk)], valid ? row : a.x, valid);
    }
    UNROLL for (int i = 0; i < TILE_CHUNKS; i += 16)
      if (i + 16 <= TILE_CHUNKS || i + part < TILE_CHUNKS)
        copy_async(&stage.weights[slot][i + part], weights + (i64)tile * TILE_BYTES + i * 16, true);
    fetch_scaling(a, stage.scaling[slot], scaling, tile, part);
  }
};

// HALVES halves of a tile, from `first`, which share a scale. It takes a panel at a time, to leave registers for
// more tokens than `accumulate_tile` can.
template <int HALVES>
DEVICE void accumulate_panels(const ProductArgs& a, float (&totals)[WARP_PANELS][OCTETS][4], const Stage& stage, int first,
                              int slot, int panels, int token, int lane) {
  float scales[2 * WARP_PANELS];
  read_lane_scales(scales, a, stage.scaling + slot, first);
  uint4 x[OCTETS][HALVES];
  UNROLL for (int i = 0; i < OCTETS; ++i)
    UNROLL for (int h = 0; h < HALVES; ++h) x[i][h] = stage.x[token + 8 * i][swizzled(token, 4 * (first + h) + lane % 4)];
  UNROLL for (int p = 0; p < WARP_PANELS; ++p) {
    if (p >= panels) break;  // also keeps ptxas from interleaving the panels, whose pending sums would spill
    const Tile tile = load_tile<false>(stage.weights[slot + p]);
    unsigned fragments[HALVES][2][4];
    UNROLL for (int h = 0; h < HALVES; ++h) weight_fragments(a.weight, tile, first + h, fragments[h]);
    UNROLL for (int i = 0; i < OCTETS; ++i) {
      float sums[4] = {};
      UNROLL for (int h = 0; h < HALVES; ++h) multiply_half(SCALED ? sums : totals[p][i], fragments[h], x[i][h]);
      if (SCALED) add_scaled(totals[p][i], sums, scales[2 * p], scales[2 * p + 1]);
    }
  }
}

// A thread owns a column. It reads residuals a run at a time: after a store, a load could not start early.
DEVICE void write_sums(const ProductArgs& a, const float* sums, int split, i64 first_token, int column_block) {
  constexpr int RUN = 8;
  const Epilogue& e = a.epilogue;
  bool paired = a.paired;
  int step = paired ? 2 : 1, width = THREADS / step, tokens = lesser(a.m - first_token, (i64)TOKENS);
  i64 col = (i64)column_block * width + threadIdx.x % width;
  const float* mine = sums + threadIdx.x % width;
  if (a.sums) {
    for (int i = 0; i < tokens; ++i) emit(a, split, first_token + i, col, mine[i * SUMS_STRIDE], 0.f);
    return;
  }
  if (col >= e.width) return;
  const Column column(e, col);
  ROLLED for (int first = threadIdx.x / width; first < tokens; first += RUN * step) {
    auto token = [&](int i) { return lesser(first + i * step, tokens - 1); };
    float residuals[RUN] = {};
    if (e.residual.data)
      load_floats(residuals, e.residual.dtype, [&](int i) { return element_at(e.residual, first_token + token(i), col); });
    UNROLL for (int i = 0; i < RUN; ++i) {
      const float* row = mine + token(i) * SUMS_STRIDE;
      if (first + i * step < tokens) column.finish(out_row(a, first_token + token(i)), row[0], paired ? row[width] : 0.f, residuals[i]);
    }
  }
}

KERNEL __launch_bounds__(THREADS) linear_tiled(const ProductArgs given) {
  follow_previous_kernel();
  ProductArgs a = given;
  Stage* stages = (Stage*)shared_memory();
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  unsigned columns = a.column_blocks, splits = a.splits;
  int column_block = blockIdx.x % columns, split = blockIdx.x / columns % splits;
  i64 first_token = find_tokens(a, blockIdx.x / columns / splits);
  if (ROUTED && !a.m) return;
  int first = split * a.split_tiles, count = lesser(a.split_tiles, (i64)tile_count(a) - first);

  i64 panel = panel_in(a, column_block, threadIdx.x / 16), copied_token = first_token + threadIdx.x / 8;
  const Loader loader{a.x + copied_token * a.x_stride + threadIdx.x % 8 * 16,
                      a.weight.data + panel * a.weight.panel_bytes + threadIdx.x % 16 * 16,
                      a.weight.scaling.data + panel * a.weight.scaling.panel_bytes,
                      (int)lesser(a.m - copied_token, (i64)TOKENS)};
  UNROLL for (int i = 0; i < STAGES - 1; ++i) {
    if (i < count) loader.fetch(a, stages[i], first + i);
    commit_copies();
  }

  int slot = warp % WARPS_ACROSS * WARP_PANELS, token = warp / WARPS_ACROSS * 8 * OCTETS;
  float totals[WARP_PANELS][OCTETS][4] = {};
  ROLLED for (int i = 0; i < count; ++i) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // tile i has landed for all, and all are done with the stage that is refilled next
    if (int ahead = i + STAGES - 1; ahead < count) loader.fetch(a, stages[ahead % STAGES], first + ahead);
    commit_copies();
    const Stage& stage = stages[i % STAGES];
#if GENERAL
    auto x_chunk = [&](int octet, int half) { return stage.x[8 * octet + lane / 4][swizzled(lane / 4, 4 * half + lane % 4)]; };
    accumulate_tile(a, totals, stage.weights + slot, stage.scaling + slot, 0, lesser(a.m - first_token, (i64)TOKENS), x_chunk);
#else
    int panels = panel_in(a, column_block, slot + WARP_PANELS - 1) - panel_in(a, column_block, slot) + 1;  // that exist
    if (SCALED && TOKENS == 64 && a.group_bits == 5) {  // the taller tile has no registers for both forms
      UNROLL for (int half = 0; half < 2; ++half) accumulate_panels<1>(a, totals, stage, half, slot, panels, token + lane / 4, lane);
    } else {
      accumulate_panels<2>(a, totals, stage, 0, slot, panels, token + lane / 4, lane);
    }
#endif
  }
  if (SCALED && !BFLOAT && a.x_scales)
    scale_tokens(totals, [&](int i) { return a.x_scales[x_row(a, lesser(first_token + token + i, a.m - 1))]; });

  // The sums go through shared memory, so that neighbouring threads write neighbouring outputs.
  __syncthreads();
  float* sums = (float*)shared_memory();
  UNROLL for (int p = 0; p < WARP_PANELS; ++p)
    UNROLL for (int i = 0; i < OCTETS; ++i)
      UNROLL for (int c = 0; c < 4; ++c)
        sums[(token + 8 * i + lane % 4 * 2 + c % 2) * SUMS_STRIDE + (slot + p) * PANEL + lane / 4 + c / 2 * 8] = totals[p][i][c];
  __syncthreads();
  write_sums(a, sums, split, first_token, column_block);
}
