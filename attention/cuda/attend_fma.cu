// Attention in float32 FMA, for any dtype and strides: float32, sm_75, and whatever attend_mma cannot read.
// A block owns ROWS rows, and each warp four. A tile of 32 keys, then its values, passes through shared
// memory as float32, PIECE channels at a time. DIM is the widest head.
// A lane owns a key while scoring, and every 32nd channel while weighing.
#include "grid.cuh"

constexpr int WARPS = THREADS / 32, WARP_ROWS = ROWS / WARPS, KEYS = 32, PER_LANE = DIM / 32;

struct Shared {
  float q[ROWS][DIM];
  float tile[KEYS][PIECE + 1];  // odd, so that the lanes' keys are in different banks
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

// Brings in the channels from `start` of the tile from key `base`, between two barriers.
DEVICE void stage(const Store& s, const Block& b, bool values, int base, int start, Shared& shared) {
  __syncthreads();
  int stop = lesser(start + PIECE, (int)(values ? s.value_dim : s.head_dim));
  const Pool& pool = values ? s.v : s.k;
  for (int i = threadIdx.x / 32; i < KEYS; i += WARPS) {
    bool valid = base + i >= b.keys.lo && base + i < b.keys.hi, coded = valid && pool.dtype == I8;
    Place at = valid ? locate(s, b.line.row, base + i) : Place{0, 0};
    float scale = coded ? meta_word(s, at, b.head, values ? V_SCALE : K_SCALE) : 1.f;
    for (int d = start + threadIdx.x % 32; d < stop; d += 32) {
      float x = valid ? load_float(slot_at(pool, at, b.head) + d * pool.dim_stride, pool.dtype) * scale : 0.f;
      for (int word = OUTLIERS; word < V_SCALE && coded && !values; ++word)
        if (Outlier<DIM> outlier = {meta_word(s, at, b.head, word)}; outlier.channel() == d) x += outlier.value();
      shared.tile[i][d - start] = x;
    }
  }
  __syncthreads();
}

KERNEL __launch_bounds__(THREADS, 1) attend_fma(const PlanArgs p) {
  follow_previous_kernel();
  const AttendArgs& a = p.call;
  const Block b = find_block(p, ROWS);
  if (b.rows <= 0) return;
  Shared& shared = *(Shared*)shared_memory();
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, dim = a.store.head_dim, value_dim = a.store.value_dim;
  for (int row = warp; row < ROWS; row += WARPS)
    for (int d = lane; d < dim; d += 32) shared.q[row][d] = query_value(a, b, row, d) * a.scoring.scale;

  Softmax states[WARP_ROWS];
  float weighted[WARP_ROWS][PER_LANE] = {};
  for (int base = b.keys.lo / KEYS * KEYS; base < b.keys.hi; base += KEYS) {
    float terms[WARP_ROWS] = {};
    ROLLED for (int start = 0; start < DIM; start += PIECE) {
      stage(a.store, b, false, base, start, shared);
      for (int d = 0; d < lesser(dim - start, PIECE); ++d)
        UNROLL for (int r = 0; r < WARP_ROWS; ++r) terms[r] = fmaf(shared.q[warp + r * WARPS][start + d], shared.tile[lane][d], terms[r]);
    }
    UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
      Query q = query_in(a, b, warp + r * WARPS);
      Keys keys = visible(a, b.line, q.token);
      int key = base + lane;
      bool seen = warp + r * WARPS < b.rows && key >= greater(keys.lo, b.keys.lo) && key < lesser(keys.hi, b.keys.hi);
      float logit = seen ? adjusted(a.scoring, b, q, key, terms[r]) : -INFINITE;
      float decay = states[r].raise(lanes_max(fmaxf(logit, -INFINITE)));
      terms[r] = term(logit, shift_for(states[r].largest));
      states[r].sum += lanes_sum(terms[r]);
      UNROLL for (int i = 0; i < PER_LANE; ++i) weighted[r][i] *= decay;
    }
    UNROLL for (int start = 0; start < DIM; start += PIECE) {
      stage(a.store, b, true, base, start, shared);
      for (int key = 0; key < lesser(KEYS, b.keys.hi - base); ++key)
        UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
          if (warp + r * WARPS >= b.rows) break;
          float weight = __shfl_sync(ALL_LANES, terms[r], key), *sums = weighted[r] + start / 32;
          UNROLL for (int i = 0; i < PIECE / 32; ++i)
            if (weight != 0 && start + lane + 32 * i < value_dim) sums[i] = fmaf(weight, shared.tile[key][lane + 32 * i], sums[i]);
        }
    }
  }

  UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
    if (warp + r * WARPS >= b.rows) break;
    Writer write(a, b, warp + r * WARPS, states[r], lane == 0);
    UNROLL for (int i = 0; i < PER_LANE; ++i) write(lane + 32 * i, weighted[r][i]);
  }
}
