// The softmax's peak and sum for each row of logits, the logit of a given token, and the likeliest tokens.
// A block owns a row, and reads it from L2 once for the sum and once for each place in the ranking.
#include "args.cuh"
#include "ranking.cuh"

constexpr int RUN = 8;  // loads that a thread has in flight

struct RatingArgs {
  float* logits;
  int *tokens, *out;
  i64 rows, width, top;
};

// Calls visit(logit, index) for this thread's share of a row. Adding zero makes -0.0 tie with 0.0.
template <typename Visit>
DEVICE void for_each_logit(const float* logits, i64 width, Visit visit) {
  for (i64 first = threadIdx.x; first < width; first += RUN * THREADS) {
    float values[RUN];
    UNROLL for (int i = 0; i < RUN; ++i) values[i] = logits[lesser(first + i * THREADS, width - 1)];
    UNROLL for (int i = 0; i < RUN; ++i)
      if (first + i * THREADS < width) visit(values[i] + 0.f, first + i * THREADS);
  }
}

// Every thread gets the highest rank that is below `limit`.
DEVICE i64 next_rank(const float* logits, i64 width, i64 limit) {
  i64 best = 0;
  for_each_logit(logits, width, [&](float logit, i64 index) {
    i64 rank = rank_of(logit, index);
    if (rank < limit) best = greater(best, rank);
  });
  return across_warps(lanes_max(best), [](i64 a, i64 b) { return greater(a, b); });
}

DEVICE void store_pair(int* pair, int token, const float* logits) {
  if (threadIdx.x) return;
  pair[0] = token;
  pair[1] = __float_as_uint(logits[greater(token, 0)]);
}

KERNEL __launch_bounds__(THREADS) rate_tokens(const RatingArgs a) {
  const float* logits = a.logits + blockIdx.x * a.width;
  int* out = a.out + blockIdx.x * 2 * (2 + a.top);
  i64 rank = next_rank(logits, a.width, ABOVE_ALL);
  float peak = logits[index_of(rank)];
  double sum = 0;
  for_each_logit(logits, a.width, [&](float logit, i64) { sum += fast_exp2((logit - peak) * LOG2_E); });
  sum = across_warps(lanes_sum(sum), [](double a, double b) { return a + b; });
  if (threadIdx.x == 0) {
    out[0] = __float_as_uint(peak);
    out[1] = __float_as_uint((float)sum);
  }
  store_pair(out + 2, a.tokens[blockIdx.x], logits);
  for (int place = 0; place < a.top; ++place) {
    if (place) rank = next_rank(logits, a.width, rank);
    store_pair(out + 4 + 2 * place, index_of(rank), logits);
  }
}
