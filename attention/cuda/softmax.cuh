// The running softmax of one query, and the one rule by which tiles, splits and `merge_attention` combine.
#pragma once
#include "common.cuh"

// What to subtract from logits whose largest is `largest`: never infinity, so hidden ones give 0, not NaN.
DEVICE float shift_for(float largest) { return largest == -INFINITE ? 0.f : largest; }

DEVICE float term(float logit, float shift) { return fast_exp2((logit - shift) * LOG2_E); }

struct Softmax {
  float largest = -INFINITE, sum = 0;

  // Takes in a new maximum, and returns the factor by which everything summed so far must shrink.
  __device__ __forceinline__ float raise(float logit) {
    float before = largest;
    largest = greater(largest, logit);
    float decay = term(before, shift_for(largest));
    sum *= decay;
    return decay;
  }

  // Merges another state into this one, and its weighted `value` into `weighted`.
  __device__ __forceinline__ void fold(float other_largest, float other_sum, float value, float& weighted) {
    if (other_sum == 0) return;
    float decay = raise(other_largest), weight = term(other_largest, shift_for(largest));
    sum = fmaf(other_sum, weight, sum);
    weighted = fmaf(value, weight, weighted * decay);
  }

  __device__ __forceinline__ float normaliser() const { return sum == 0 ? 0.f : 1.f / sum; }
  __device__ __forceinline__ float log_sum_exp() const { return largest + logf(sum); }
};
