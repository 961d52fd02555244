// The product for up to 64 tokens, which memory bandwidth limits.
//
// A piece of work is PANELS panels of output columns, over one split of k. Its weights stream through a ring of
// cp.async stages, which is filled while the previous kernel is still running. A team of warps owns two of the
// panels, and its members share each stage's tiles; their sums are added in order at the end of the piece. If k
// is split, the blocks that finish a column block add the splits, also in order.
//
// With up to 16 tokens the grid is persistent, unless it may be ROUTED, and the ring runs on from one piece into
// the next. With RESIDENT_BYTES, all of x is kept in shared memory; otherwise each stage has its share of x.
#include "accumulate.cuh"

constexpr int WARPS = THREADS / 32, TEAMS = PANELS / 2, MEMBERS = WARPS / TEAMS;
constexpr int STAGE_K = STAGE_TILES * TILE_K, COLUMNS = PANELS * PANEL, OCTETS = TOKENS / 8;
constexpr bool PERSISTENT = TOKENS <= 16 && !ROUTED;
constexpr int STAGE_CHUNKS = STAGE_TILES * TILE_CHUNKS;
constexpr int TILES_AT_ONCE = GENERAL ? 1 : STAGE_TILES;  // unrolling the general form would triple its build time
constexpr int X_PADDING = 64;  // puts the two tokens that a quarter of a warp reads in different banks
constexpr int X_STRIDE = 2 * STAGE_K + X_PADDING;

struct Stage {
  uint4 weights[PANELS][STAGE_CHUNKS];
  u8 scaling[PANELS][SCALING_BYTES];
};

struct Shared {
  Stage stages[STAGES];
  u8 x[RESIDENT_BYTES ? RESIDENT_BYTES : STAGES * TOKENS * X_STRIDE];
  float team_scratch[TEAM_SCRATCH];
  float x_scales[TOKENS];
};

// A piece's sums take the place of its last stage or, if no piece follows, of everything.
using Sums = float[MEMBERS][TOKENS][COLUMNS + 4];
using Totals = float[2][OCTETS][4];

static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(Sums) <= (PERSISTENT ? sizeof(Stage) : SHARED_BYTES));
static_assert(STAGE_TILES % MEMBERS == 0 && STAGE_TILES * PANELS * 8 <= THREADS);

struct Piece {
  int column_block, split, first, stop;  // the last two are tiles

  __device__ __forceinline__ Piece(const ProductArgs& a, unsigned index) {
    column_block = index / (unsigned)a.splits;
    split = index % (unsigned)a.splits;
    first = split * (int)a.split_tiles;
    stop = lesser(first + (int)a.split_tiles, tile_count(a));
  }
};

DEVICE int piece_count(const ProductArgs& a) { return a.column_blocks * a.splits; }

// Walks through the stages of a block's pieces, ahead of the arithmetic. A thread copies a part of one panel.
struct Loader {
  static constexpr int PARTS = THREADS / PANELS;
  int index, tile, stop;
  const u8 *weights, *scaling;

  __device__ __forceinline__ void begin(const ProductArgs& a, int piece_index) {
    const Piece piece(a, index = piece_index);
    i64 panel = existing_panel(a, panel_in_slot(a, piece.column_block, threadIdx.x / PARTS, PANELS));
    tile = piece.first, stop = piece.stop;
    weights = a.weight.data + panel * a.weight.panel_bytes + threadIdx.x % PARTS * 16;
    scaling = a.weight.scaling.data + panel * a.weight.scaling.panel_bytes;
  }

  __device__ __forceinline__ bool has_more(const ProductArgs& a) const { return PERSISTENT ? index < piece_count(a) : tile < stop; }

  __device__ __forceinline__ void advance(const ProductArgs& a) {
    tile += STAGE_TILES;
    if (PERSISTENT && tile >= stop) begin(a, index + gridDim.x);
  }

  __device__ __forceinline__ void fetch_weights(const ProductArgs& a, Stage& stage) const {
    int slot = threadIdx.x / PARTS, part = threadIdx.x % PARTS, chunks = (stop - tile) * TILE_CHUNKS;
    const u8* source = weights + (i64)tile * TILE_BYTES;
    UNROLL for (int i = 0; i < STAGE_CHUNKS; i += PARTS)
      if (i + PARTS <= STAGE_CHUNKS || i + part < STAGE_CHUNKS) copy_async(&stage.weights[slot][i + part], source + 16 * i, i + part < chunks);
    fetch_scaling(a, stage.scaling[slot], scaling, tile, part);
  }

  __device__ __forceinline__ void fetch_x(const ProductArgs& a, u8* target) const {
    constexpr int CHUNKS = STAGE_K / 8;
    int chunk = threadIdx.x % CHUNKS, first = threadIdx.x / CHUNKS, col = tile * TILE_K + 8 * chunk;
    bool valid = col < (int)a.weight.k;
    const u8* source = a.x + (valid ? 2 * col : 0);
    UNROLL for (int i = 0; i < TOKENS; i += THREADS / CHUNKS)
      if (int token = first + i; token < (int)a.m)
        copy_async(target + token * X_STRIDE + 16 * chunk, source + x_row(a, token) * a.x_stride, valid);
  }
};

// Asks L2 for the stages after those that the ring has room for, so that memory is busy while the block waits.
DEVICE void prefetch_stages(const ProductArgs& a, int first_piece) {
  if (threadIdx.x % WARPS) return;  // a warp's prefetches are issued one by one, so all the warps take some
  int each = ceil_div((int)a.split_tiles, STAGE_TILES);
  ROLLED for (int task = threadIdx.x / WARPS; task < a.prefetched_stages * PANELS; task += 32) {
    int stage = STAGES - 1 + task / PANELS, index = first_piece + stage / each * gridDim.x;
    const Piece piece(a, index);
    int tile = piece.first + stage % each * STAGE_TILES, tiles = lesser(piece.stop - tile, STAGE_TILES);
    if (index >= piece_count(a) || tiles <= 0) continue;
    i64 panel = existing_panel(a, panel_in_slot(a, piece.column_block, task % PANELS, PANELS));
    prefetch(a.weight.data + panel * a.weight.panel_bytes + (i64)tile * TILE_BYTES, tiles * TILE_BYTES);
    prefetch_scaling(a, a.weight.scaling.data + panel * a.weight.scaling.panel_bytes, tile);
  }
}

DEVICE int resident_stride(const ProductArgs& a) { return 2 * TILE_K * tile_count(a) + X_PADDING; }

DEVICE void fetch_all_x(const ProductArgs& a, Shared& shared) {
  int k = a.weight.k, padded_k = TILE_K * tile_count(a), stride = resident_stride(a);
  if (a.input.rows.data) {
    const RowTeam team(a.m);
    u8* target = team.row < a.m ? shared.x + team.row * stride : nullptr;
    Input input = a.input;
    if (!SCALED || BFLOAT) input.rescaled = input.rotated = false, input.rows.dtype = F32;  // so that the compiler knows
    float scale = stage_row(input, lesser(team.row, (int)a.m - 1), team, target, DTYPE, padded_k, shared.team_scratch);
    if (target && team.rank == 0) shared.x_scales[team.row] = scale;
    return;
  }
  ROLLED for (int token = 0; token < a.m; ++token)
    ROLLED for (int col = 8 * threadIdx.x; col < padded_k; col += 8 * THREADS)
      copy_async(shared.x + token * stride + 2 * col, a.x + token * a.x_stride + (col < k ? 2 * col : 0), col < k);
}

// A thread finishes one of a piece's columns, for every STEP-th token, a run of them at a time.
struct Finisher {
  static constexpr int STEP = THREADS / COLUMNS, COUNT = TOKENS / STEP, RUN = COUNT < 8 ? COUNT : 8;
  static constexpr bool LOADS_EARLY = COUNT <= 4;  // biases and residuals come with the first stage, given registers
  int row;      // of the weight
  bool exists;  // whether the weight has that row
  bool writes;  // whether the output has that column: a gate writes for its partner
  Column column;
  float residuals[RUN] = {};

  __device__ __forceinline__ Finisher(const ProductArgs& a, const Piece& piece)
      : row(panel_in_slot(a, piece.column_block, threadIdx.x % COLUMNS / PANEL, PANELS) * PANEL + threadIdx.x % PANEL),
        exists(row < (a.paired && threadIdx.x % 32 < PANEL ? a.epilogue.width : a.weight.n)),
        writes(row < a.epilogue.width),
        column(a.epilogue, writes ? row : 0) {
    if (LOADS_EARLY) load_residuals(a, threadIdx.x / COLUMNS);
  }

  __device__ __forceinline__ void load_residuals(const ProductArgs& a, int first) {
    const Matrix& residual = a.epilogue.residual;
    if (residual.data)
      load_floats(residuals, residual.dtype, [&](int i) { return element_at(residual, lesser(first + i * STEP, (int)a.m - 1), column.col); });
  }

  __device__ __forceinline__ float* partial(const ProductArgs& a, int split, int token) const {
    return partial_sums(a, split, token) + row;
  }

  __device__ __forceinline__ float add_members(const Sums& sums, int token) const {
    float sum = 0;
    UNROLL for (int member = 0; member < MEMBERS; ++member) sum += sums[member][token][threadIdx.x % COLUMNS];
    return sum;
  }

  __device__ __forceinline__ void finish_run(const ProductArgs& a, const Sums& sums, int run) {
    int m = a.m, first = threadIdx.x / COLUMNS + run * RUN * STEP;
    if (first >= m) return;
    if (!LOADS_EARLY) load_residuals(a, first);
    float totals[RUN] = {};
    if (!a.sums) {
      UNROLL for (int i = 0; i < RUN; ++i) totals[i] = add_members(sums, first + i * STEP);
    } else if (exists) {
      _Pragma("unroll 4") for (int split = 0; split < a.splits; ++split)
        UNROLL for (int i = 0; i < RUN; ++i) totals[i] += load_fresh(partial(a, split, lesser(first + i * STEP, m - 1)));
    }
    UNROLL for (int i = 0; i < RUN; ++i) {
      float partner = __shfl_xor_sync(ALL_LANES, totals[i], PANEL);
      if (writes && first + i * STEP < m) column.finish(out_row(a, first + i * STEP), totals[i], partner, residuals[i]);
    }
  }

  __device__ __forceinline__ void finish(const ProductArgs& a, const Piece& piece, const Sums& sums) {
    int runs = ceil_div((int)a.m, RUN * STEP);
    if (a.sums) {
      _Pragma("unroll 4") for (int token = threadIdx.x / COLUMNS; token < (int)a.m; token += STEP)
        if (exists) *partial(a, piece.split, token) = add_members(sums, token);
      if (!a.counters) return;
      int* counters = a.counters + MEETING_COUNTERS * piece.column_block;
      if (COUNT > RUN) return Meeting(counters, a.splits).share(runs, [&](int run) { finish_run(a, sums, run); });
      if (!arrives_last(counters, a.splits)) return;
    }
    ROLLED for (int run = 0; run < runs; ++run) finish_run(a, sums, run);
  }
};

// On Hopper a block of few tokens leaves half the registers to the next kernel's. Elsewhere that limit would spill.
KERNEL __launch_bounds__(THREADS, TOKENS <= 16 && __CUDA_ARCH__ == 900 ? 2 : 1) linear_stream(const ProductArgs given) {
  let_next_kernel_start();
  ProductArgs a = given;
  int first_piece = blockIdx.x;
  if (is_routed(a)) {
    wait_for_previous_kernel();  // which decides whose weights to read
    first_piece = blockIdx.x % (unsigned)piece_count(a);
    if (!narrow_to_batch(a, blockIdx.x / (unsigned)piece_count(a))) return;
  }
  Shared& shared = *(Shared*)shared_memory();
  Loader loader;
  loader.begin(a, first_piece);
  Loader for_x = loader;
  ROLLED for (int slot = 0; slot < STAGES - 1 && loader.has_more(a); ++slot, loader.advance(a))
    loader.fetch_weights(a, shared.stages[slot]);
  if (RESIDENT_BYTES && blockIdx.x == 0 && threadIdx.x == 0) prefetch_norm(a.input);
  prefetch_stages(a, first_piece);
  wait_for_previous_kernel();
  if (!for_x.has_more(a)) return;

  if (RESIDENT_BYTES) fetch_all_x(a, shared);
  ROLLED for (int slot = 0; slot < STAGES - 1; ++slot) {
    if (!RESIDENT_BYTES && for_x.has_more(a)) {
      for_x.fetch_x(a, shared.x + slot * TOKENS * X_STRIDE);
      for_x.advance(a);
    }
    commit_copies();
  }
  if (a.x_scales && threadIdx.x < a.m) shared.x_scales[threadIdx.x] = a.x_scales[x_row(a, threadIdx.x)];

  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, team = warp % TEAMS, member = warp / TEAMS;
  // Tokens past the last give sums that are dropped. Resident x has no rows for them, so they repeat the last.
  const u8* lane_x = shared.x + lane % 4 * 16 + (RESIDENT_BYTES ? lesser(lane / 4, (int)a.m - 1) * resident_stride(a) : lane / 4 * X_STRIDE);
  int slot = STAGES - 1;  // of the stage that was multiplied last
  ROLLED for (int index = first_piece; index < piece_count(a); index += gridDim.x) {
    const Piece piece(a, index);
    Finisher early(a, piece);  // compiled away if it is not used
    Totals totals = {};
    ROLLED for (int first = piece.first; first < piece.stop; first += STAGE_TILES) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // this stage has landed for all, and all are done with the one that is refilled
      if (loader.has_more(a)) {
        loader.fetch_weights(a, shared.stages[slot]);
        if (!RESIDENT_BYTES) loader.fetch_x(a, shared.x + slot * TOKENS * X_STRIDE);
        loader.advance(a);
      }
      commit_copies();
      slot = slot == STAGES - 1 ? 0 : slot + 1;
      const u8* x = lane_x + (RESIDENT_BYTES ? 2 * TILE_K * first : slot * TOKENS * X_STRIDE);
      const Stage& stage = shared.stages[slot];
      _Pragma("unroll TILES_AT_ONCE") for (int i = 0; i < STAGE_TILES; i += MEMBERS) {
        int tile = i + member;
        if (first + tile >= piece.stop) break;
        auto x_chunk = [&](int octet, int half) { return *(const uint4*)(x + 2 * TILE_K * tile + 8 * octet * X_STRIDE + 64 * half); };
        accumulate_tile(a, totals, stage.weights + 2 * team, stage.scaling + 2 * team, tile, a.m, x_chunk);
      }
    }
    if (a.x_scales || (RESIDENT_BYTES && a.input.rescaled)) scale_tokens(totals, [&](int token) { return shared.x_scales[token]; });

    __syncthreads();  // all are done with the stage that the sums overwrite
    Sums& sums = *(Sums*)&shared.stages[PERSISTENT ? slot : 0];
    UNROLL for (int p = 0; p < 2; ++p)
      UNROLL for (int i = 0; i < OCTETS; ++i)
        UNROLL for (int c = 0; c < 4; ++c)
          sums[member][8 * i + lane % 4 * 2 + c % 2][(2 * team + p) * PANEL + lane / 4 + c / 2 * 8] = totals[p][i][c];
    __syncthreads();
    if (Finisher::LOADS_EARLY) early.finish(a, piece, sums);
    else Finisher(a, piece).finish(a, piece, sums);
    if (!PERSISTENT) break;
  }
}
