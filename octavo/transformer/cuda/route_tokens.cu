// Choosing each token's experts. A warp owns a token, and reads its few logits from L1 once for each place in
// the ranking.
#include "ranking.cuh"

struct RouteArgs {
  float* logits;
  int* chosen;
  float* gates;
  i64 tokens, experts, top, renormalise;
};

// Every lane gets the highest rank that is below `limit`. Adding zero makes -0.0 tie with 0.0.
DEVICE i64 next_expert(const float* logits, int experts, i64 limit) {
  i64 best = 0;
  for (int expert = threadIdx.x % 32; expert < experts; expert += 32) {
    i64 rank = rank_of(logits[expert] + 0.f, expert);
    if (rank < limit) best = greater(best, rank);
  }
  return lanes_max(best);
}

KERNEL __launch_bounds__(THREADS) route_tokens(const RouteArgs a) {
  follow_previous_kernel();
  i64 token = thread_index() / 32;
  if (token >= a.tokens) return;
  int lane = threadIdx.x % 32;
  const float* logits = a.logits + token * a.experts;
  int* chosen = a.chosen + token * a.top;

  i64 rank = next_expert(logits, a.experts, ABOVE_ALL);
  float peak = logits[index_of(rank)];
  for (int place = 0; place < a.top; ++place) {
    if (place) rank = next_expert(logits, a.experts, rank);
    if (place % 32 == lane) chosen[place] = index_of(rank);  // so a lane reads back only what it wrote
  }

  float total = 0;
  for (int i = lane; i < (a.renormalise ? a.top : a.experts); i += 32)
    total += expf(logits[a.renormalise ? chosen[i] : i] - peak);
  total = lanes_sum(total);
  for (int place = lane; place < a.top; place += 32)
    a.gates[token * a.top + place] = expf(logits[chosen[place]] - peak) / total;
}
