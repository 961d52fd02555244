// The end of a draw: walk a row's kept tokens in the vocabulary's order until their weight passes a target.
// Each block tallies its chunk, and the last finds the right chunk and then the token in it.
#include "choice.cuh"

struct Place {
  i64 chunk;
  Tally before;
};

// A tally here counts the ties, and weighs the kept tokens that rank above them.
DEVICE i64 kept_weight(const Search& s, Tally tally) { return tally.weight + lesser(tally.count, s.ties) * s.tie_weight; }

// Each of this thread's RUN neighbouring tokens of a chunk, and their sum.
DEVICE Tally tally_run(Tally (&each)[RUN], const ChoiceArgs& c, i64 row, i64 chunk, const Search& s, Scale scale) {
  float logits[RUN];
  load_logits(logits, c, row, chunk * CHUNK + threadIdx.x * RUN, 1);
  Tally sum = {0, 0};
  UNROLL for (int i = 0; i < RUN; ++i) {
    i64 key = key_of(logits[i]), weight = weight_of(c, logits[i], scale);
    each[i] = {weight && key >= s.low && key <= s.high, key > s.high && s.phase == AMONG_KEPT ? weight : 0};
    sum = sum + each[i];
  }
  return sum;
}

DEVICE Tally part_of(const ChoiceLaunch& a, i64 row, i64 chunk) {
  const i64* part = a.parts + 2 * (row * a.chunks + chunk);
  return {load_fresh(part), load_fresh(part + 1)};
}

// Sets the target, and gives every thread the chunk in which it falls.
DEVICE Place find_chunk(const ChoiceLaunch& a, i64 row, Search& s, double uniform) {
  Place* found = (Place*)(shared_memory() + SCAN_BYTES / 2);
  int share = (unsigned)(a.chunks + THREADS - 1) / THREADS;
  i64 first = threadIdx.x * share, stop = lesser(first + share, a.chunks);
  Tally sum = {0, 0}, total;
  for (i64 chunk = first; chunk < stop; ++chunk) sum = sum + part_of(a, row, chunk);
  Tally before = sum_before(sum, total);
  s.target = s.phase == AMONG_TIES ? (s.ties - 1) * s.tie_weight : point_on(kept_weight(s, total), uniform);
  for (i64 chunk = first; chunk < stop; ++chunk) {
    Tally after = before + part_of(a, row, chunk);
    if (kept_weight(s, before) <= s.target && s.target < kept_weight(s, after)) *found = {chunk, before};
    before = after;
  }
  __syncthreads();
  return *found;
}

KERNEL __launch_bounds__(THREADS) draw_token(const ChoiceLaunch a) {
  follow_previous_kernel();
  i64 row = blockIdx.x / (unsigned)a.chunks;
  Draw draw = draw_of(a, row);
  int best = a.call.tokens[row];
  if (draw.top_k <= 1 || best < 0) return;
  Search search = current_search(a, row, draw);
  Scale scale = scale_of(a.call.logits[row * a.call.width + best], draw, search);

  Tally each[RUN], total;
  sum_before(tally_run(each, a.call, row, blockIdx.x % (unsigned)a.chunks, search, scale), total);
  if (threadIdx.x == 0) ((Tally*)a.parts)[blockIdx.x] = total;
  if (!arrives_last(a.arrivals + row, a.chunks)) return;

  Place place = find_chunk(a, row, search, draw.uniform);
  Tally before = place.before + sum_before(tally_run(each, a.call, row, place.chunk, search, scale), total);
  UNROLL for (int i = 0; i < RUN; ++i) {
    Tally after = before + each[i];
    if (kept_weight(search, before) <= search.target && search.target < kept_weight(search, after))
      a.call.tokens[row] = place.chunk * CHUNK + threadIdx.x * RUN + i;
    before = after;
  }
}
