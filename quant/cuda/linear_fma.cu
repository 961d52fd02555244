// The product in plain FMA, for float32 x, precision="exact" and sm_75. A block owns 16 output columns (and
// their partners, if gated) of TOKENS tokens. Its warps take turns along k, loading weights straight into
// registers, and their sums are added in warp order.
#include "fragments.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int IN_FLIGHT = BITS <= 8 ? 2 : 1;  // tiles

constexpr int OCTETS = 4 * IN_FLIGHT;  // of weights, that a lane holds: (tile, half of k, row)

// The tiles that a warp has in flight, and the scales and offsets of the lane's share of them.
struct Operands {
  Tile tiles[IN_FLIGHT];
  Factors<OCTETS> factors;

  template <typename TileAt>
  __device__ __forceinline__ Operands(const ProductArgs& a, i64 panel, int lane, TileAt tile_at) {
    const Packed& w = a.weight;
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      tiles[i] = load_tile<true>((const uint4*)(w.data + panel * w.panel_bytes + (i64)tile_at(i) * TILE_BYTES));
    if (!SCALED) return;
    factors.read(w.scaling, [&](int i) {
      int col = lesser(tile_at(i / 4) * TILE_K + i / 2 % 2 * 32 + lane % 4 * 8, (int)w.k - 1);
      return Place{w.scaling.data + panel * w.scaling.panel_bytes, col >> a.group_bits, col >> BLOCK_BITS, lane / 4 + i % 2 * 8};
    });
  }
};

using Totals = float[TOKENS][2];
using Rows = i64[TOKENS];

struct Shared {
  Rows rows;  // where those of x start; in registers they would spill
  float sums[WARPS][TOKENS * PANEL];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void accumulate(const ProductArgs& a, Totals& totals, const Operands& o, int tile, const Rows& rows, int tokens, int col) {
  UNROLL for (int half = 0; half < 2; ++half) {
    int first = col + 32 * half + threadIdx.x % 4 * 8;
    if (first >= (int)a.weight.k) break;
    float w[2][8], scales[2];
    UNROLL for (int row = 0; row < 2; ++row) {
      int octet = 4 * tile + 2 * half + row;
      weight_values(a.weight, o.tiles[tile], half, row, w[row]);
      scales[row] = SCALED ? o.factors.scales[octet] : 1.f;
      if (SCALED && a.weight.scaling.offsets_at) {  // the elements themselves, so that no sums cancel
        UNROLL for (int j = 0; j < 8; ++j) w[row][j] = o.factors.element(a.weight.scaling, octet, w[row][j]);
        scales[row] = 1.f;
      }
    }
    UNROLL for (int i = 0; i < TOKENS; ++i) {
      if (i >= tokens) break;
      const uint4* source = (const uint4*)(a.x + rows[i] + first * sizeof(float));
      uint4 low = source[0], high = source[1];
      unsigned x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      UNROLL for (int row = 0; row < 2; ++row) {
        float sum = 0;
        UNROLL for (int j = 0; j < 8; ++j) sum = fmaf(w[row][j], __uint_as_float(x[j]), sum);
        totals[i][row] = fmaf(sum, scales[row], totals[i][row]);
      }
    }
  }
}

DEVICE void deposit(const Totals& totals, float* mine, int lane) {
  UNROLL for (int i = 0; i < 2 * TOKENS; ++i) {
    float sum = lanes_sum<4>(totals[i / 2][i % 2]);
    if (lane % 4 == 0) mine[i / 2 * PANEL + lane / 4 + i % 2 * 8] = sum;
  }
}

KERNEL __launch_bounds__(THREADS, 2) linear_fma(const ProductArgs given) {
  follow_previous_kernel();
  ProductArgs a = given;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  unsigned columns = a.column_blocks, splits = a.splits;
  int column_block = blockIdx.x % columns, split = blockIdx.x / columns % splits;
  i64 token = find_tokens(a, blockIdx.x / columns / splits);
  if (!a.m) return;
  int team = a.paired ? WARPS / 2 : WARPS;  // the warps that share a panel
  i64 panel = column_block + warp / team * (a.epilogue.width / PANEL);
  int stop = lesser((split + 1) * a.split_tiles, (i64)tile_count(a));

  int tokens = lesser(a.m - token, (i64)TOKENS);
  Shared& shared = *(Shared*)shared_memory();
  if (threadIdx.x < tokens) shared.rows[threadIdx.x] = x_row(a, token + threadIdx.x) * a.x_stride;
  __syncthreads();

  Totals totals = {};
  for (int first = split * a.split_tiles + warp % team; first < stop; first += IN_FLIGHT * team) {
    const Operands operands(a, panel, lane, [&](int i) { return lesser(first + i * team, stop - 1); });
    UNROLL for (int i = 0; i < IN_FLIGHT; ++i)
      if (first + i * team < stop) accumulate(a, totals, operands, i, shared.rows, tokens, (first + i * team) * TILE_K);
  }

  deposit(totals, shared.sums[warp], lane);
  __syncthreads();
  if (threadIdx.x < TOKENS * PANEL) {
    float sum = 0, up = 0;
    UNROLL for (int w = 0; w < WARPS; ++w) (w < team ? sum : up) += shared.sums[w][threadIdx.x];
    emit(a, split, token + threadIdx.x / PANEL, (i64)column_block * PANEL + threadIdx.x % PANEL, sum, up);
  }
}
