// Attention's two products by mma.sync, for a warp's BANDS bands. An int8 cache's codes are widened in registers.
#pragma once
#include "band.cuh"
#include "widen.cuh"

// Over the warp's slice of the channels.
DEVICE void score(Scores (&scores)[BANDS], const QueryRow* queries, const KeyTile& keys) {
  int lane = threadIdx.x % 32, first = slice_of_warp() * KEY_SLICE, first_chunk = slice_of_warp() * (KEY_SLICE / CHUNK);
  UNROLL for (int d = 0; d < KEY_SLICE; d += 16) {
    unsigned q[BANDS][4];
    UNROLL for (int band = 0; band < BANDS; ++band) load_matrices<false>(q[band], &queries[16 * band + lane % 16][first + d + lane / 16 * 8]);
    constexpr int AT_ONCE = INT8 ? 4 : 2;  // fragments of 8 keys
    UNROLL for (int f = 0; f < KEYS / 8; f += AT_ONCE) {
      unsigned k[4];
      int chunk = first_chunk + d / CHUNK;
      load_matrices<false>(k, INT8 ? &keys[8 * f + lane][chunk] : &keys[8 * f + lane / 16 * 8 + lane % 8][chunk + lane / 8 % 2]);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        unsigned b0 = INT8 ? bytes_to_pair<BFLOAT, 0, 1>(k[i] ^ 0x80808080u) : k[2 * i % 4];
        unsigned b1 = INT8 ? bytes_to_pair<BFLOAT, 2, 3>(k[i] ^ 0x80808080u) : k[2 * i % 4 + 1];
        UNROLL for (int band = 0; band < BANDS; ++band) mma<BFLOAT>(scores[band][f + i], q[band], b0, b1);
      }
    }
  }
}

DEVICE void weigh(Band (&bands)[BANDS], const Scores (&terms)[BANDS], const ValueTile& values) {
  constexpr int CHUNKS = VALUE_SLICE / CHUNK;
  int lane = threadIdx.x % 32, first_chunk = slice_of_warp() * CHUNKS;
  UNROLL for (int key = 0; key < KEYS; key += 16) {
    unsigned p[BANDS][4];
    UNROLL for (int band = 0; band < BANDS; ++band) pack_terms(p[band], terms[band], key);
    UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
      unsigned v[4];
      load_matrices<true>(v, &values[key + lane % 16][first_chunk + chunk + lane / 16]);
      UNROLL for (int i = 0; i < 2; ++i) {
        if constexpr (INT8) {
          unsigned low = v[2 * i] ^ 0x80808080u, high = v[2 * i + 1] ^ 0x80808080u;
          UNROLL for (int band = 0; band < BANDS; ++band) {
            auto* both = bands[band].weighted + 2 * (chunk + i);
            mma<BFLOAT>(both[0], p[band], bytes_to_pair<BFLOAT, 0, 2>(low), bytes_to_pair<BFLOAT, 0, 2>(high));
            mma<BFLOAT>(both[1], p[band], bytes_to_pair<BFLOAT, 1, 3>(low), bytes_to_pair<BFLOAT, 1, 3>(high));
          }
        } else {
          UNROLL for (int band = 0; band < BANDS; ++band) mma<BFLOAT>(bands[band].weighted[chunk + i], p[band], v[2 * i], v[2 * i + 1]);
        }
      }
    }
  }
}
