// Attention in float32 FMA, for any dtype and strides: float32, sm_75, and whatever attend_mma cannot read.
// A block owns ROWS rows, and each warp four. A tile of 32 keys, then its values, passes through shared
// memory as float32. A lane owns a key while scoring, and every 32nd channel while weighing.
#include "grid.cuh"

constexpr int WARPS = THREADS / 32, WARP_ROWS = ROWS / WARPS, KEYS = 32;

struct Shared {
  float q[ROWS][MAX_HEAD_DIM];
  float tile[KEYS][MAX_HEAD_DIM + 1];  // odd, so that the lanes' keys are in different banks
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void stage(const Store& s, const Block& b, bool values, int base, Shared& shared) {
  const Pool& pool = values ? s.v : s.k;
  for (int i = threadIdx.x / 32; i < KEYS; i += WARPS) {
    bool valid = base + i >= b.keys.lo && base + i < b.keys.hi, coded = valid && pool.dtype == I8;
    Place at = valid ? locate(s, b.line.row, base + i) : Place{0, 0};
    float scale = coded ? meta_word(s, at, b.head, values ? V_SCALE : K_SCALE) : 1.f;
    for (int d = threadIdx.x % 32; d < s.head_dim; d += 32) {
      float x = valid ? load_float(slot_at(pool, at, b.head) + d * pool.dim_stride, pool.dtype) * scale : 0.f;
      for (int word = OUTLIERS; word < V_SCALE && coded && !values; ++word)
        if (float outlier = meta_word(s, at, b.head, word); outlier_channel(outlier) == d) x += outlier_value(outlier);
      shared.tile[i][d] = x;
    }
  }
}

KERNEL __launch_bounds__(THREADS, 1) attend_fma(const PlanArgs p) {
  follow_previous_kernel();
  const AttendArgs& a = p.call;
  const Block b = find_block(p, ROWS);
  if (b.rows <= 0) return;
  Shared& shared = *(Shared*)shared_memory();
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, dim = a.store.head_dim;
  for (int row = warp; row < ROWS; row += WARPS)
    for (int d = lane; d < dim; d += 32) shared.q[row][d] = query_value(a, b, row, d) * a.scoring.scale;

  Softmax states[WARP_ROWS];
  float weighted[WARP_ROWS][PER_LANE] = {};
  for (int base = b.keys.lo / KEYS * KEYS; base < b.keys.hi; base += KEYS) {
    __syncthreads();
    stage(a.store, b, false, base, shared);
    __syncthreads();
    float terms[WARP_ROWS] = {};
    for (int d = 0; d < dim; ++d)
      UNROLL for (int r = 0; r < WARP_ROWS; ++r) terms[r] = fmaf(shared.q[warp + r * WARPS][d], shared.tile[lane][d], terms[r]);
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
    __syncthreads();
    stage(a.store, b, true, base, shared);
    __syncthreads();
    for (int key = 0; key < lesser(KEYS, b.keys.hi - base); ++key)
      UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
        if (warp + r * WARPS >= b.rows) break;
        float weight = __shfl_sync(ALL_LANES, terms[r], key);
        UNROLL for (int i = 0; i < PER_LANE; ++i)
          if (weight != 0 && lane + 32 * i < dim) weighted[r][i] = fmaf(weight, shared.tile[key][lane + 32 * i], weighted[r][i]);
      }
  }

  UNROLL for (int r = 0; r < WARP_ROWS; ++r) {
    if (warp + r * WARPS >= b.rows) break;
    Writer write(a, b, warp + r * WARPS, states[r], lane == 0);
    UNROLL for (int i = 0; i < PER_LANE; ++i) write(lane + 32 * i, weighted[r][i]);
  }
}
