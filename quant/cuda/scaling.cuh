// Reading a weight's scales and offsets, in any format, from global or shared memory. Every kernel does it here.
#pragma once
#include "args.cuh"

// Where one row's entries for one group are.
struct Place {
  const u8* panel;  // the first byte of its planes
  int group, block, row;
};

DEVICE float load_entry(const u8* at, int dtype) { return dtype == U8 ? (float)*at : load_float(at, dtype); }

// N entries of the plane that starts `at` bytes into a panel. The dtype is decided once, so that all the loads are
// in flight together; unless INTEGERS, it is a float type.
template <bool INTEGERS, int N, typename PlaceOf>
DEVICE void read_entries(float (&values)[N], int at, int dtype, PlaceOf place_of) {
  auto as = [&](int known) {
    UNROLL for (int i = 0; i < N; ++i) {
      const Place place = place_of(i);
      values[i] = load_entry(place.panel + at + (place.group * PANEL + place.row) * item_size(known), known);
    }
  };
  if (dtype == F32) as(F32);
  else if (dtype == F16) as(F16);
  else if (dtype == BF16 || !INTEGERS) as(BF16);
  else if (dtype == I8) as(I8);
  else as(U8);
}

// The scales and offsets of N groups, with their two levels multiplied out.
template <int N>
struct Factors {
  float scales[N], offsets[N];

  template <typename PlaceOf>
  __device__ __forceinline__ void read(const Scaling& s, PlaceOf place_of) {
    read_plane(scales, 0, s.scale_dtype, s.block_scales_at, place_of);
    if ((int)s.offsets_at) read_plane(offsets, s.offsets_at, s.offset_dtype, s.block_offsets_at, place_of);
  }

  // What a signed `value` of the i-th group means, rounded as the makers of these formats round it.
  __device__ __forceinline__ float element(const Scaling& s, int i, float value) const {
    if (!s.offsets_at) return scales[i] * value;
    value += (int)s.code_shift;
    return s.zero_points ? scales[i] * (value - offsets[i]) : scales[i] * value + offsets[i];
  }

  // The same element is the scale times the signed value, plus this.
  __device__ __forceinline__ float intercept(const Scaling& s, int i) const {
    float shift = (int)s.code_shift;
    return (int)s.zero_points ? scales[i] * (shift - offsets[i]) : fmaf(scales[i], shift, offsets[i]);
  }

 private:
  template <typename PlaceOf>
  DEVICE void read_plane(float (&values)[N], int at, int dtype, int blocks_at, PlaceOf place_of) {
    float blocks[N];
    UNROLL for (int i = 0; i < N; ++i) {
      const Place place = place_of(i);
      blocks[i] = blocks_at ? load_float(place.panel + blocks_at + (place.block * PANEL + place.row) * 2, F16) : 1.f;
    }
    read_entries<true>(values, at, dtype, place_of);
    UNROLL for (int i = 0; i < N; ++i) values[i] *= blocks[i];
  }
};
