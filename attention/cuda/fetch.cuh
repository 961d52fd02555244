// Bringing queries, keys and values into shared memory, for the kernels that use tensor cores.
//
// DIM and VALUE_DIM are head_dim and value_dim rounded up, and a tile has KEYS keys. With INT8, the cache's codes are
// copied as they are.
#pragma once
#include "block.cuh"
#include "quads.cuh"

constexpr bool BFLOAT = DTYPE == BF16;
constexpr int CHUNK = INT8 ? 16 : 8;  // the channels in 16 bytes
constexpr int RUN = 16;               // keys whose page is looked up once

// Rows have one chunk to spare, so that the eight rows of an ldmatrix cover all 32 banks.
using QueryRow = u16[DIM + 8];
using KeyTile = uint4[KEYS][DIM / CHUNK + 1];
using ValueTile = uint4[KEYS][VALUE_DIM / CHUNK + 1];

// COPIERS threads, of which this is number `rank`, start copying the tile from key `base` of a pool whose heads have
// `dim` channels. Keys that are not the block's, and channels past the head, become zeros.
template <int COPIERS, int PITCH>
DEVICE void fetch_tile(const Store& s, const Pool& pool, int dim, const Block& b, int base, int rank, uint4 (&tile)[KEYS][PITCH]) {
  constexpr int CHUNKS = PITCH - 1, SHARERS = CHUNKS & -CHUNKS;  // a power of two of threads share a key
  constexpr int AT_ONCE = COPIERS / SHARERS, EACH_RUN = AT_ONCE < RUN ? RUN / AT_ONCE : 1;
  static_assert(COPIERS % SHARERS == 0 && KEYS % AT_ONCE == 0);
  int chunk = rank % SHARERS, mine = rank / SHARERS;
  unsigned page_size = s.page_size;
  const u8* head = pool.data + b.head * pool.head_stride + (chunk * CHUNK < dim ? 16 * chunk : 0);
  auto copy = [&](int key, const u8* source, bool wanted) {
    UNROLL for (int i = 0; i < CHUNKS; i += SHARERS) {
      bool within = (chunk + i) * CHUNK < dim;
      copy_async(&tile[key][chunk + i], source + (within ? 16 * i : 0), within && wanted);
    }
  };
  bool whole = base >= b.keys.lo && base + KEYS <= b.keys.hi;
  if (whole && !s.pages) {
    const u8* source = head + b.line.row * pool.page_stride + (base + mine) * pool.token_stride;
    UNROLL for (int i = 0; i < KEYS; i += AT_ONCE, source += AT_ONCE * pool.token_stride) copy(i + mine, source, true);
  } else if (whole && page_size >= RUN && (page_size & (page_size - 1)) == 0) {
    const int* table = s.pages + b.line.row * s.pages_stride;
    int page_bits = 31 - __clz(page_size), pages[KEYS / AT_ONCE / EACH_RUN];
    UNROLL for (int i = 0; i < KEYS; i += AT_ONCE * EACH_RUN) pages[i / AT_ONCE / EACH_RUN] = table[(base + i + mine) >> page_bits];
    UNROLL for (int i = 0; i < KEYS; i += AT_ONCE * EACH_RUN) {
      const u8* source = head + pages[i / AT_ONCE / EACH_RUN] * pool.page_stride + ((base + i + mine) & (page_size - 1)) * pool.token_stride;
      UNROLL for (int j = 0; j < EACH_RUN; ++j, source += AT_ONCE * pool.token_stride) copy(i + j * AT_ONCE + mine, source, true);
    }
  } else {
    mine = opaque(mine);
    constexpr int TOGETHER = KEYS / AT_ONCE % 4 ? 1 : 4;  // keys whose pages are looked up at once
    ROLLED for (int first = mine; first < KEYS; first += TOGETHER * AT_ONCE) {
      Place places[TOGETHER];
      UNROLL for (int j = 0; j < TOGETHER; ++j)
        places[j] = locate(s, b.line.row, greater(lesser(base + first + j * AT_ONCE, b.keys.hi - 1), b.keys.lo));
      UNROLL for (int j = 0; j < TOGETHER; ++j) {
        int i = first + j * AT_ONCE;
        const u8* source = head + places[j].page * pool.page_stride + places[j].slot * pool.token_stride;
        copy(i, source, base + i >= b.keys.lo && base + i < b.keys.hi);
      }
    }
  }
}

using TileMeta = float[META_WORDS][KEYS];

template <int COPIERS>
DEVICE void fetch_meta(const Store& s, const Block& b, int base, int rank, TileMeta& meta) {
  for (int i = rank; i < KEYS; i += COPIERS) {
    Place at = locate(s, b.line.row, greater(lesser(base + i, b.keys.hi - 1), b.keys.lo));
    bool valid = base + i >= b.keys.lo && base + i < b.keys.hi;
    UNROLL for (int word = 0; word < META_WORDS; ++word) copy_float_async(&meta[word][i], &meta_word(s, at, b.head, word), valid);
  }
}

// Whether four channels of any head can be moved at once.
DEVICE bool moves_in_quads(const Heads& x, int head_dim) {
  return x.dim_stride == 2 && head_dim % 4 == 0 && (((i64)x.data | x.batch_stride | x.token_stride | x.head_stride) & 7) == 0;
}

// ldmatrix gives a lane four adjacent int8 channels of a key, so q is stored in the order that matches.
DEVICE int q_column(int d) { return INT8 ? d / 16 * 16 + d % 4 / 2 * 8 + d % 16 / 4 * 2 + d % 2 : d; }

// Channels d and d + 1.
DEVICE unsigned& query_pair(QueryRow& row, int d) { return *(unsigned*)&row[q_column(d)]; }

// The rows of `queries` from `first_row`, STEP apart, get their channels d to d + 3, which can be moved at once.
template <int ROWS, int STEP>
DEVICE void load_query_quads(const AttendArgs& a, const Block& b, int first_row, int d, QueryRow (&queries)[ROWS]) {
  constexpr int AT_ONCE = ROWS / STEP < 8 ? ROWS / STEP : 8;
  int head_dim = a.store.head_dim, rope_dim = a.rope.dim, half = a.rope.half;
  // Indices are clamped, since a branch would make each load wait for the last.
  bool turns = d < rope_dim, leads = turns && d / half % 2 == 0;
  int mine = lesser(d, head_dim - 4), partner = !turns || half == 1 ? mine : leads ? d + half : d - half;
  ROLLED for (int first = first_row; first < ROWS; first += AT_ONCE * STEP) {
    Quad x[AT_ONCE];
    const u8* heads[AT_ONCE];
    int positions[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      Query q = query_in(a, b, lesser(first + i * STEP, b.rows - 1));
      heads[i] = head_at(a.q, b.index, b.line.start + q.token, q.head), positions[i] = b.line.q_position + q.token;
      load_quad(x[i], heads[i] + 2 * mine, DTYPE);
    }
    if (turns) UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const float* angles = a.rope.table + (i64)greater(positions[i], -positions[i]) * 2 * rope_dim + d;
      Quad others, cos, sin;
      load_quad(others, heads[i] + 2 * partner, DTYPE);
      load_quad(cos, (const u8*)angles, F32);
      load_quad(sin, (const u8*)(angles + rope_dim), F32);
      UNROLL for (int j = 0; j < 4; ++j) {
        float turn = (half == 1 ? others[j ^ 1] : others[j]) * sin[j];
        x[i][j] = x[i][j] * cos[j] + ((half == 1 ? j % 2 == 0 : leads) != (positions[i] < 0) ? -turn : turn);
      }
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      UNROLL for (int j = 0; j < 4; j += 2) {
        bool exists = first + i * STEP < b.rows && d < head_dim;
        query_pair(queries[first + i * STEP], d + j) = exists ? pack_pair<BFLOAT>(x[i][j], x[i][j + 1]) : 0;
      }
  }
}

// LOADERS threads write the block's queries, rotated, with zeros past the ends.
template <int LOADERS, int ROWS>
DEVICE void load_queries(const AttendArgs& a, const Block& b, int rank, QueryRow (&queries)[ROWS]) {
  constexpr int SHARERS = (DIM & -DIM) / 4;  // a power of two of threads share a row
  int rope_dim = a.rope.dim, half = a.rope.half;
  bool simple_rope = !rope_dim || (rope_dim % 4 == 0 && (half == 1 || half % 4 == 0) && (i64)a.rope.table % 16 == 0);
  if (moves_in_quads(a.q, a.store.head_dim) && simple_rope) {
    ROLLED for (int d = 0; d < DIM; d += 4 * SHARERS)
      load_query_quads<ROWS, LOADERS / SHARERS>(a, b, rank / SHARERS, d + rank % SHARERS * 4, queries);
    return;
  }
  ROLLED for (int i = 2 * rank; i < ROWS * DIM; i += 2 * LOADERS) {
    int row = i / DIM, d = i % DIM;
    query_pair(queries[row], d) = pack_pair<BFLOAT>(query_value(a, b, row, d), query_value(a, b, row, d + 1));
  }
}
