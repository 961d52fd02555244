// What is done to a product's sums: the bias, the activation and the residual.
#pragma once
#include "args.cuh"

DEVICE float activate(float x, int activation) {
  if (activation == IDENTITY) return x;
  if (activation == RELU) return greater(x, 0.f);
  if (activation == GELU || activation == GEGLU) return 0.5f * x * erfcf(x * -0.70710678f);
  float z = activation == GELU_TANH || activation == GEGLU_TANH ? 1.5957691216f * x * fmaf(x * x, 0.044715f, 1.f) : x;
  return __fdividef(x, 1.f + expf(-z));
}

// The epilogue of one column of the output.
struct Column {
  const Epilogue& e;
  i64 col;
  float bias = -0.f, up_bias = -0.f;  // adding -0 changes no bits

  __device__ __forceinline__ Column(const Epilogue& e, i64 col) : e(e), col(col) {
    if (!e.bias.data) return;
    bias = load(e.bias, 0, col);
    if (e.activation >= SWIGLU) up_bias = load(e.bias, 0, e.width + col);
  }

  __device__ __forceinline__ void finish(i64 token, float sum, float up, float residual) const {
    float y = activate(sum + bias, e.activation);
    if (e.activation >= SWIGLU) y *= up + up_bias;
    store(e.out, token, col, e.residual.data ? fmaf(residual, e.residual_scale, y) : y);
  }
};

DEVICE void finish(const Epilogue& e, i64 token, i64 col, float sum, float up) {
  Column(e, col).finish(token, sum, up, e.residual.data ? load(e.residual, token, col) : 0.f);
}
