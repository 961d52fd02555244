// The running softmax of one query, and the one rule by which tiles, splits and `merge_attention` combine.
#pragma once
#include "common.cuh"

// What to subtract from logits whose largest is `largest`: never infinity, so hidden ones give 0, not NaN.
DEVICE float shift_for(float largest) { return largest == -INFINITE ? 0.f : largest; }

// `to_bits` turns a difference of logits into a power of two. It can carry a scale that the logits still lack.
DEVICE float term(float logit, float shift, float to_bits = LOG2_E) { return fast_exp2((logit - shift) * to_bits); }

struct Softmax {
  float largest = -INFINITE, sum = 0;

  // Takes in a new maximum, and returns the factor by which everything summed so far must shrink.
  __device__ __forceinline__ float raise(float logit, float to_bits = LOG2_E) {
    float before = largest;
    largest = greater(largest, logit);
    float decay = term(before, shift_for(largest), to_bits);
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

  // The same for four values, with no branch for loads to wait behind. An empty state's values are zeros.
  __device__ __forceinline__ void fold(float2 other, float4 values, float (&weighted)[4]) {
    float decay = raise(other.x), weight = term(other.x, shift_for(largest));
    const float each[4] = {values.x, values.y, values.z, values.w};
    sum = fmaf(other.y, weight, sum);
    UNROLL for (int i = 0; i < 4; ++i) weighted[i] = fmaf(each[i], weight, weighted[i] * decay);
  }

  __device__ __forceinline__ float normaliser() const { return sum == 0 ? 0.f : 1.f / sum; }
  __device__ __forceinline__ float log_sum_exp() const { return largest + logf(sum); }
};
