// Attention on tensor cores, in the manner of FlashAttention-2. Each warp owns BANDS bands of 16 rows, whose
// scores and outputs stay in registers. Keys and values alternate through shared memory: values arrive while
// keys are scored, and the next keys while values are weighed. Prefill runs four warps a block. Decode runs
// one, over a split of the keys, and relies on many resident blocks to keep memory busy.
//
// DIM is head_dim rounded up. With INT8, the cache's codes are copied as they are and widened in registers.
#include "block.cuh"
#include "widen.cuh"

constexpr bool BFLOAT = DTYPE == BF16;
constexpr int WARPS = THREADS / 32, ROWS = WARPS * BANDS * 16;
constexpr int CHUNKS = DIM / (INT8 ? 16 : 8);  // of 16 bytes, in a key

// Rows have one chunk to spare, so that the eight rows of an ldmatrix cover all 32 banks.
struct Shared {
  u16 q[ROWS][DIM + 8];
  uint4 k[KEYS][CHUNKS + 1], v[KEYS][CHUNKS + 1];
  const u8* sources[2][2][KEYS];  // (tile parity, k or v, key); null for a key that is not the block's
  float meta[2][META_WORDS][KEYS];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

using Scores = float[BANDS][KEYS / 8][4];
using Outputs = float[BANDS][DIM / 8][4];

// ldmatrix gives a lane four adjacent int8 channels of a key, so q is stored in the order that matches.
DEVICE int q_column(int d) { return INT8 ? d / 16 * 16 + d % 4 / 2 * 8 + d % 16 / 4 * 2 + d % 2 : d; }

// The channel in column n of output fragment f. For int8 values, even and odd channels form two fragments.
DEVICE int output_channel(int f, int n) { return INT8 ? f / 2 * 16 + 2 * n + f % 2 : 8 * f + n; }

DEVICE void locate_tile(const Store& s, const Block& b, int base, int parity, Shared& shared) {
  for (int i = threadIdx.x; i < KEYS; i += THREADS) {
    bool valid = base + i >= b.keys.lo && base + i < b.keys.hi;
    Place at = valid ? locate(s, b.line.row, base + i) : Place{0, 0};
    shared.sources[parity][0][i] = valid ? slot_at(s.k, at, b.head) : nullptr;
    shared.sources[parity][1][i] = valid ? slot_at(s.v, at, b.head) : nullptr;
    if (INT8) UNROLL for (int word = 0; word < META_WORDS; ++word)
      shared.meta[parity][word][i] = valid ? meta_word(s, at, b.head, word) : 0.f;
  }
}

DEVICE void fetch(const Store& s, uint4 (&tile)[KEYS][CHUNKS + 1], const u8* const (&sources)[KEYS]) {
  int chunk = threadIdx.x % CHUNKS;
  bool within = chunk * (DIM / CHUNKS) < s.head_dim;
  _Pragma("unroll 4") for (int i = threadIdx.x / CHUNKS; i < KEYS; i += THREADS / CHUNKS) {
    bool valid = within && sources[i];
    copy_async(&tile[i][chunk], valid ? sources[i] + 16 * chunk : s.k.data, valid);
  }
  commit_copies();
}

// A warp's rows, a few at a time. Indices are clamped, since a branch would make each load wait for the last.
template <bool ROTARY>
DEVICE void load_queries(const AttendArgs& a, const Block& b, Shared& shared, int first_row, int lane) {
  constexpr int AT_ONCE = (ROTARY ? 512 : 1024) / DIM, CHANNELS = DIM / 32;
  Heads x = a.q;
  x.dtype = DTYPE;  // as it already is, but now the compiler knows
  int head_dim = a.store.head_dim;
  ROLLED for (int row = first_row; row < first_row + 16 * BANDS; row += AT_ONCE) {
    float values[AT_ONCE][CHANNELS] = {};
    if (row < b.rows) UNROLL for (int r = 0; r < AT_ONCE; ++r) {
      Query q = query_in(a, b, lesser(row + r, b.rows - 1));
      const u8* at = head_at(x, b.index, b.line.start + q.token, q.head);
      UNROLL for (int i = 0, d = lane; i < CHANNELS; ++i, d += 32) {
        float value = load_float(at + lesser(d, head_dim - 1) * x.dim_stride, DTYPE);
        if constexpr (ROTARY) {
          float turned = rotate(value, x, at, lesser(d, (int)a.rope.dim - 1), a.rope, b.line.q_position + q.token);
          value = choose(d < a.rope.dim, turned, value);
        }
        values[r][i] = choose(d < head_dim, value, 0.f);
      }
    }
    UNROLL for (int r = 0; r < AT_ONCE; ++r)
      UNROLL for (int i = 0; i < CHANNELS; ++i) shared.q[row + r][q_column(lane + 32 * i)] = narrow(values[r][i], DTYPE);
  }
}

DEVICE void score(Scores& scores, const Shared& shared, int first_row, int lane) {
  UNROLL for (int d = 0; d < DIM; d += 16) {
    unsigned q[BANDS][4];
    UNROLL for (int band = 0; band < BANDS; ++band)
      load_matrices<false>(q[band], &shared.q[first_row + 16 * band + lane % 16][d + lane / 16 * 8]);
    constexpr int AT_ONCE = INT8 ? 4 : 2;  // fragments of 8 keys
    UNROLL for (int f = 0; f < KEYS / 8; f += AT_ONCE) {
      unsigned k[4];
      load_matrices<false>(k, INT8 ? &shared.k[8 * f + lane][d / 16] : &shared.k[8 * f + lane / 16 * 8 + lane % 8][d / 8 + lane / 8 % 2]);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        unsigned b0 = INT8 ? bytes_to_pair<BFLOAT, 0, 1>(k[i] ^ 0x80808080u) : k[2 * i % 4];
        unsigned b1 = INT8 ? bytes_to_pair<BFLOAT, 2, 3>(k[i] ^ 0x80808080u) : k[2 * i % 4 + 1];
        UNROLL for (int band = 0; band < BANDS; ++band) mma<BFLOAT>(scores[band][f + i], q[band], b0, b1);
      }
    }
  }
}

DEVICE void weigh(Outputs& outputs, const Scores& terms, const Shared& shared, int lane) {
  UNROLL for (int key = 0; key < KEYS; key += 16) {
    unsigned p[BANDS][4];  // two score fragments have the shape of one A fragment
    UNROLL for (int band = 0; band < BANDS; ++band)
      UNROLL for (int i = 0; i < 4; ++i) {
        const float* pair = terms[band][key / 8 + i / 2] + i % 2 * 2;
        p[band][i] = pack_pair<BFLOAT>(pair[0], pair[1]);
      }
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
      unsigned v[4];
      load_matrices<true>(v, &shared.v[key + lane % 16][chunk + lane / 16]);
      UNROLL for (int i = 0; i < 2; ++i) {
        if constexpr (INT8) {
          unsigned low = v[2 * i] ^ 0x80808080u, high = v[2 * i + 1] ^ 0x80808080u;
          UNROLL for (int band = 0; band < BANDS; ++band) {
            auto* both = outputs[band] + 2 * (chunk + i);
            mma<BFLOAT>(both[0], p[band], bytes_to_pair<BFLOAT, 0, 2>(low), bytes_to_pair<BFLOAT, 0, 2>(high));
            mma<BFLOAT>(both[1], p[band], bytes_to_pair<BFLOAT, 1, 3>(low), bytes_to_pair<BFLOAT, 1, 3>(high));
          }
        } else {
          UNROLL for (int band = 0; band < BANDS; ++band) mma<BFLOAT>(outputs[band][chunk + i], p[band], v[2 * i], v[2 * i + 1]);
        }
      }
    }
  }
}

// A lane's scores of one row: number i is that of key 8 (i / 2) + 2t + i % 2.
using Row = float[KEYS / 4];

DEVICE int key_of(int i, int lane) { return i / 2 * 8 + lane % 4 * 2 + i % 2; }

DEVICE void restore_keys(Row& x, const u16* q, const float (&meta)[META_WORDS][KEYS], int lane) {
  UNROLL for (int i = 0; i < KEYS / 4; ++i) {
    x[i] *= meta[K_SCALE][key_of(i, lane)];
    UNROLL for (int word = OUTLIERS; word < V_SCALE; ++word) {
      float outlier = meta[word][key_of(i, lane)];
      x[i] = fmaf(widen(q[q_column(outlier_channel(outlier))], DTYPE), outlier_value(outlier), x[i]);
    }
  }
}

DEVICE void hide_and_adjust(Row& x, const AttendArgs& a, const Block& b, int row, int base, int lane) {
  Query q = query_in(a, b, row);
  Keys keys = visible(a, b.line, q.token);
  int lo = greater(keys.lo, b.keys.lo) - base, hi = row < b.rows ? lesser(keys.hi, b.keys.hi) - base : 0;
  UNROLL for (int i = 0; i < KEYS / 4; ++i) {
    int key = key_of(i, lane);
    x[i] = key < lo || key >= hi ? -INFINITE : ADJUSTED ? adjusted(a.scoring, b, q, base + key, x[i]) : x[i];
  }
}

// Logits to terms. Each of a row's four lanes keeps a sum of its own until the end.
DEVICE float exponentiate(Row& x, Softmax& state) {
  float largest = -INFINITE;
  UNROLL for (int i = 0; i < KEYS / 4; ++i) largest = fmaxf(largest, x[i]);
  float decay = state.raise(lanes_max<4>(largest)), shift = shift_for(state.largest);
  UNROLL for (int i = 0; i < KEYS / 4; ++i) state.sum += x[i] = term(x[i], shift);
  return decay;
}

// Shared memory limits the resident blocks. Left to guess their number, ptxas spills to fit one more.
KERNEL __launch_bounds__(THREADS, 1) attend_mma(const PlanArgs p) {
  const AttendArgs& a = p.call;
  const Block b = find_block(p, ROWS);
  if (b.rows <= 0) return;
  Shared& shared = *(Shared*)shared_memory();
  int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * BANDS * 16, start = b.keys.lo / KEYS * KEYS, parity = 0;
  // Tiles between these keys are seen whole by every row.
  int whole_lo = greater(visible(a, b.line, (b.first + b.rows - 1) / (int)a.group).lo, b.keys.lo);
  int whole_hi = lesser(visible(a, b.line, b.first / (int)a.group).hi, b.keys.hi);

  locate_tile(a.store, b, start, parity, shared);
  __syncthreads();
  if (start < b.keys.hi) fetch(a.store, shared.k, shared.sources[parity][0]);
  if (a.rope.dim) load_queries<true>(a, b, shared, first_row, lane);
  else load_queries<false>(a, b, shared, first_row, lane);

  Softmax states[BANDS][2];
  Outputs outputs = {};
  ROLLED for (int base = start; base < b.keys.hi; base += KEYS, parity ^= 1) {
    wait_for_copies<0>();
    __syncthreads();  // the keys have landed, and all are done with the last values
    fetch(a.store, shared.v, shared.sources[parity][1]);
    locate_tile(a.store, b, base + KEYS, parity ^ 1, shared);
    Scores scores = {};
    score(scores, shared, first_row, lane);
    wait_for_copies<0>();
    __syncthreads();  // the values have landed, and all are done with the keys
    if (base + KEYS < b.keys.hi) fetch(a.store, shared.k, shared.sources[parity ^ 1][0]);

    UNROLL for (int r = 0; r < 2 * BANDS; ++r) {
      int band = r / 2, half = r % 2, row = first_row + 8 * r + lane / 4;
      Row x;
      UNROLL for (int i = 0; i < KEYS / 4; ++i) x[i] = scores[band][i / 2][2 * half + i % 2];
      if (INT8) restore_keys(x, shared.q[row], shared.meta[parity], lane);
      UNROLL for (int i = 0; i < KEYS / 4; ++i) x[i] *= a.scoring.scale;
      if (ADJUSTED || base < whole_lo || base + KEYS > whole_hi) hide_and_adjust(x, a, b, row, base, lane);
      float decay = exponentiate(x, states[band][half]);
      // A value's scale goes into its term, times 127 until the end, or small ones would underflow float16.
      if (INT8) UNROLL for (int i = 0; i < KEYS / 4; ++i) x[i] *= 127.f * shared.meta[parity][V_SCALE][key_of(i, lane)];
      UNROLL for (int i = 0; i < KEYS / 4; ++i) scores[band][i / 2][2 * half + i % 2] = x[i];
      UNROLL for (int i = 0; i < DIM / 4; ++i) outputs[band][i / 2][2 * half + i % 2] *= decay;
    }
    weigh(outputs, scores, shared, lane);
  }

  UNROLL for (int r = 0; r < 2 * BANDS; ++r) {
    int band = r / 2, half = r % 2, row = first_row + 8 * r + lane / 4;
    states[band][half].sum = lanes_sum<4>(states[band][half].sum);
    if (row >= b.rows) continue;
    Writer write(a, b, row, states[band][half], lane % 4 == 0);
    write.dtype = b.parts ? F32 : DTYPE;  // as it already is, but now the compiler knows
    if (INT8) write.gain *= 1.f / 127;
    UNROLL for (int i = 0; i < DIM / 4; ++i) write(output_channel(i / 2, lane % 4 * 2 + i % 2), outputs[band][i / 2][2 * half + i % 2]);
  }
}
