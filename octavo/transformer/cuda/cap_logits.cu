// The soft cap of a model's logits, in place. A thread owns one.
#include "common.cuh"

struct CapArgs {
  float* logits;
  i64 size;
  alignas(8) float cap;
};

KERNEL __launch_bounds__(THREADS) cap_logits(const CapArgs a) {
  i64 index = thread_index();
  if (index < a.size) a.logits[index] = tanhf(a.logits[index] / a.cap) * a.cap;
}
