// One round of each row's radix search: a histogram of the keys that are still in range, and the choice of a bin.
// A row that has no search under way leaves at once.
#include "choice.cuh"

constexpr int DIGIT_BITS = 11;
constexpr int MY_BINS = BINS / THREADS;
// Shared memory adds only 32-bit integers natively, so a weight goes there in two halves.
constexpr int HALF_BITS = 20;
static_assert(BINS == 1 << DIGIT_BITS && (i64)CHUNK << HALF_BITS <= HIGHEST_KEY);
static_assert(SCAN_BYTES + 3 * BINS * sizeof(unsigned) <= SHARED_BYTES);

// A bin spans 2**shift keys.
DEVICE int shift_for(const Search& s) {
  i64 span = s.high - s.low + 1;
  return span > 1 << 2 * DIGIT_BITS ? 32 - DIGIT_BITS : span > BINS ? 32 - 2 * DIGIT_BITS : 0;
}

// Add this block's tokens to the row's bins, which hold the highest keys first.
DEVICE void fill_bins(const ChoiceArgs& c, const float (&logits)[RUN], const Search& s, Scale scale, i64* bins) {
  unsigned* counts = (unsigned*)(shared_memory() + SCAN_BYTES);
  unsigned *uppers = counts + BINS, *lowers = uppers + BINS;
  for (int i = threadIdx.x; i < 3 * BINS; i += THREADS) counts[i] = 0;
  __syncthreads();
  int shift = shift_for(s);
  UNROLL for (int i = 0; i < RUN; ++i) {
    i64 key = key_of(logits[i]), weight = weight_of(c, logits[i], scale);
    if (!weight || key < s.low || key > s.high) continue;
    int bin = (s.high - key) >> shift;
    atomicAdd(counts + bin, 1u);
    atomicAdd(uppers + bin, (unsigned)(weight >> HALF_BITS));
    atomicAdd(lowers + bin, (unsigned)weight & ((1 << HALF_BITS) - 1));
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
    if (!counts[bin]) continue;
    atomicAdd((u64*)bins + bin, ((u64)uppers[bin] << HALF_BITS) + lowers[bin]);
    atomicAdd((u64*)bins + BINS + bin, (u64)counts[bin]);
  }
}

// The weight to pass for the kept tokens to reach top_p of `weight`.
DEVICE i64 top_p_target(i64 weight, double top_p) { return lesser(greater((i64)ceil(top_p * weight), 1ll), weight) - 1; }

// The target of a search whose first histogram, of the whole row, has come to `total`.
DEVICE i64 first_target(const Search& s, Tally total, const Draw& draw) {
  if (s.phase == TOP_K) return lesser((i64)draw.top_k, total.count) - 1;
  if (s.phase == TOP_P) return top_p_target(total.weight, draw.top_p);
  return point_on(lesser(s.nucleus, total.weight), draw.uniform);  // min-p may keep less than top-p
}

// What follows a search that has come down to `bin`, whose tokens are alike.
DEVICE Search conclude(Search s, Tally bin, const Draw& draw) {
  s.tie_weight = bin.weight / bin.count;
  s.ties = (s.phase == TOP_K ? s.target : s.target / s.tie_weight) + 1;
  i64 kept = s.before + s.ties * s.tie_weight;
  if (s.phase == TOP_P) return {RANKED_DRAW, 0, HIGHEST_KEY, -1, 0, 0, 0, kept};
  if (s.phase == TOP_K && draw.top_p < 1) return {TOP_P, 0, HIGHEST_KEY, top_p_target(kept, draw.top_p), 0, 0, 0, 0};
  s.phase = s.phase == TOP_K ? AMONG_KEPT : AMONG_TIES;
  return s;
}

// Find the bin in which the target falls, and leave all the bins zero. One thread has it, and moves the search on.
DEVICE void choose_bin(Search s, const Draw& draw, i64* bins, Search& next) {
  Tally mine[MY_BINS], sum = {0, 0}, total;
  i64* at = bins + threadIdx.x * MY_BINS;
  UNROLL for (int i = 0; i < MY_BINS; ++i) mine[i] = {load_fresh(at + BINS + i), load_fresh(at + i)};
  UNROLL for (int i = 0; i < MY_BINS; ++i) {
    sum = sum + mine[i];
    if (mine[i].count) at[i] = at[BINS + i] = 0;
  }
  Tally before = sum_before(sum, total);
  bool by_count = s.phase == TOP_K;
  if (s.target < 0) s.target = first_target(s, total, draw);

  i64 left = s.target - (by_count ? before.count : before.weight), weight = before.weight;
  int index = -1;
  Tally found = {0, 0};
  UNROLL for (int i = 0; i < MY_BINS; ++i) {
    i64 measure = by_count ? mine[i].count : mine[i].weight;
    if (index >= 0 || left < 0) continue;
    if (left < measure) index = i, found = mine[i];
    else left -= measure, weight += mine[i].weight;
  }
  if (index < 0) return;
  int shift = shift_for(s);
  s.high -= (i64)(threadIdx.x * MY_BINS + index) << shift;
  s.low = s.high - (1ll << shift) + 1;
  s.target = left;
  s.before += weight;
  next = shift == 0 || found.count == 1 ? conclude(s, found, draw) : s;
}

KERNEL __launch_bounds__(THREADS) narrow_search(const ChoiceLaunch a) {
  follow_previous_kernel();
  i64 row = blockIdx.x / (unsigned)a.chunks, chunk = blockIdx.x % (unsigned)a.chunks;
  Draw draw = draw_of(a, row);
  int best = a.call.tokens[row];
  if (draw.top_k <= 1 || best < 0) return;
  Search search = current_search(a, row, draw);
  if (search.phase >= AMONG_KEPT) return;

  Scale scale = scale_of(a.call.logits[row * a.call.width + best], draw, search);
  float logits[RUN];
  load_logits(logits, a.call, row, chunk * CHUNK + threadIdx.x, THREADS);
  i64* bins = (i64*)a.bins + row * 2 * BINS;
  fill_bins(a.call, logits, search, scale, bins);
  if (arrives_last(a.arrivals + row, a.chunks)) choose_bin(search, draw, bins, stored_search(a, row));
}
