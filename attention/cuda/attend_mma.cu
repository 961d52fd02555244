// Attention for many queries by mma.sync, in the manner of FlashAttention-2. Each warp owns BANDS bands of 16
// rows, whose scores and weighted sums stay in registers. Keys and values alternate through shared memory: values
// arrive while keys are scored, and the next keys while values are weighed.
#include "grid.cuh"
#include "products.cuh"

constexpr int WARPS = THREADS / 32, ROWS = WARPS / SLICES * BANDS * 16;

struct Shared {
  QueryRow q[ROWS];
  KeyTile k;
  ValueTile v;
  TileMeta meta[2];  // of even and odd tiles
  Block block;       // there are no registers for it
#if SLICES > 1
  float partial_scores[WARPS][KEYS / 2][32];  // a lane's, over its warp's slice of the channels
#endif
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void fetch_values(const Store& s, const Block& b, int base, Shared& shared) {
  fetch_tile<THREADS>(s, s.v, s.value_dim, b, base, threadIdx.x, shared.v);
  commit_copies();
}

DEVICE void fetch_keys(const Store& s, const Block& b, int base, int parity, Shared& shared) {
  if (base >= b.keys.hi) return;
  if (INT8) fetch_meta<THREADS>(s, b, base, threadIdx.x, shared.meta[parity]);
  fetch_tile<THREADS>(s, s.k, s.head_dim, b, base, threadIdx.x, shared.k);
  commit_copies();
}

// A barrier, across which the two warps that share a band also add their scores. Both get the same sums.
DEVICE void meet_and_add(Scores& scores, Shared& shared) {
#if SLICES > 1
  static_assert(SLICES == 2 && BANDS == 1);
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < KEYS / 2; ++i) shared.partial_scores[warp][i][lane] = scores[i / 4][i % 4];
  __syncthreads();
  UNROLL for (int i = 0; i < KEYS / 2; ++i) scores[i / 4][i % 4] += shared.partial_scores[warp ^ 1][i][lane];
#else
  __syncthreads();
#endif
}

// Shared memory limits the resident blocks. Left to guess their number, ptxas spills to fit one more.
KERNEL __launch_bounds__(THREADS, 1) attend_mma(const PlanArgs p) {
  follow_previous_kernel();
  const AttendArgs& a = p.call;
  Shared& shared = *(Shared*)shared_memory();
  if (threadIdx.x < 32) {
    const Block found = find_block(p, ROWS);
    if (threadIdx.x == 0) shared.block = found;
  }
  __syncthreads();
  const Block& b = shared.block;
  if (b.rows <= 0) return;
  int first_row = threadIdx.x / 32 / SLICES * BANDS * 16, start = b.keys.lo < b.keys.hi ? b.keys.lo / KEYS * KEYS : b.keys.hi, parity = 0;
  const Keys whole = visible_to_all(a, b);
  fetch_keys(a.store, b, start, parity, shared);
  load_queries<THREADS>(a, b, threadIdx.x, shared.q);
  __syncthreads();

  Band bands[BANDS];
  ROLLED for (int base = start; base < b.keys.hi; base += KEYS, parity ^= 1) {
    wait_for_copies<0>();
    __syncthreads();  // the keys have landed, and all are done with the last values
    fetch_values(a.store, b, base, shared);
    Scores scores[BANDS] = {};
    score(scores, shared.q + first_row, shared.k);
    wait_for_copies<0>();
    meet_and_add(scores[0], shared);  // the values have landed, and all are done with the keys
    fetch_keys(a.store, b, base + KEYS, parity ^ 1, shared);
    bool at_edge = base < whole.lo || base + KEYS > whole.hi;
    UNROLL for (int i = 0; i < BANDS; ++i) {
      bands[i].exponentiate(scores[i], a, b, first_row + 16 * i, base, at_edge, shared.q + first_row + 16 * i, &shared.meta[parity]);
      bands[i].shrink();
    }
    weigh(bands, scores, shared.v);
  }
  if (SLICES > 1) __syncthreads();  // results take the place of queries, which the band's other warp reads
  UNROLL for (int i = 0; i < BANDS; ++i)
    bands[i].write(a, b, first_row + 16 * i, [&](int row, int d) { return (unsigned*)&shared.q[row][d]; });
}
