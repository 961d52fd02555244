// Builds the sequence table from lengths on the device, as HostSequences in attention/sequences.py does on the host.
//
// A sequence with a bad value gets an empty line, so that the kernels after this one touch nothing for it, and its
// results are set to NaN here. Padding gets its zeros here too. Each sequence has `parts` blocks: all of them
// check it, the first writes its line, and they share the filling.
#include "args.cuh"
#include "integers.cuh"

constexpr int WARPS = THREADS / 32;

struct PageCheck {
  Integers ids;
  i64 row_stride, page_size, n_pages;
  int* copy;
  i64 copy_stride;
};

struct DescribeArgs {
  Integers cu_seqlens, q_lengths, kv_lengths, cache_lengths, rows;
  PageCheck pages;
  int* sequences;
  Heads out, lse;
  i64 n_heads, head_dim, batch, tokens, given, cache_rows, max_queries, max_keys, positions, rotates, may_end_early;
};

struct DescribeLaunch {
  DescribeArgs call;
  i64 parts;
};

enum Fault { BAD_SEQUENCE = 1, BAD_OFFSETS = 2 };

struct Sequence {
  i64 row, start, queries, keys, fresh, q_position, k_position;
  bool valid;  // as far as its own lengths go
};

DEVICE Sequence sequence_at(const DescribeArgs& a, int index) {
  Sequence s;
  bool packed = a.cu_seqlens.data;
  s.start = integer_or(a.cu_seqlens, index, 0);
  s.queries = packed ? integer_at(a.cu_seqlens, index + 1) - s.start : integer_or(a.q_lengths, index, a.tokens);
  if (a.cache_lengths.data) {
    i64 past = integer_at(a.cache_lengths, index);
    s.row = integer_or(a.rows, index, index);
    s.fresh = a.given == a.tokens ? s.queries : a.given;
    s.keys = past + s.fresh;
    s.q_position = s.k_position = past;
    s.valid = past >= 0 && s.row >= 0 && s.row < a.cache_rows;
  } else {
    s.row = packed ? s.start : index;
    s.keys = packed ? s.queries : integer_or(a.kv_lengths, index, a.given);
    s.fresh = a.rotates ? s.keys : 0;
    s.q_position = s.keys - s.queries;
    s.k_position = 0;
    s.valid = s.keys >= 0;
  }
  s.valid &= s.queries >= 0 && s.queries <= a.max_queries && s.keys <= a.max_keys;
  if (a.rotates) s.valid &= greater(s.q_position + s.queries, 1 - s.q_position) <= a.positions;
  return s;
}

DEVICE bool offsets_are_bad(const DescribeArgs& a) {
  i64 end = integer_at(a.cu_seqlens, a.batch);
  bool bad = integer_at(a.cu_seqlens, 0) != 0 || end > a.tokens || (end < a.tokens && !a.may_end_early);
  for (int i = threadIdx.x; i < a.batch; i += THREADS) bad |= integer_at(a.cu_seqlens, i + 1) < integer_at(a.cu_seqlens, i);
  return bad;
}

DEVICE bool row_is_repeated(const DescribeArgs& a, int index, i64 row) {
  bool repeated = false;
  for (int i = threadIdx.x; i < a.batch; i += THREADS) repeated |= i != index && integer_at(a.rows, i) == row;
  return repeated;
}

DEVICE i64 page_id(const PageCheck& p, i64 row, int index) { return integer_at(p.ids, index, row * p.row_stride); }

DEVICE int pages_of(const PageCheck& p, i64 keys) { return ((unsigned)keys + (unsigned)p.page_size - 1) / (unsigned)p.page_size; }

// Checks the sequence's page ids, and copies them as int32 to where the other kernels look.
DEVICE bool pages_are_outside(const PageCheck& p, int index, const Sequence& s, bool copies) {
  bool outside = false;
  for (int i = threadIdx.x, count = pages_of(p, s.keys); i < count; i += THREADS) {
    i64 page = page_id(p, s.row, i);
    outside |= page < 0 || page >= p.n_pages;
    if (copies) p.copy[index * p.copy_stride + i] = page;
  }
  return outside;
}

// Whether a page that is to take new tokens is in use anywhere else in the batch. A warp scans a sequence.
DEVICE bool writes_a_shared_page(const DescribeArgs& a, int index, const Sequence& s) {
  const PageCheck& p = a.pages;
  int first = (unsigned)(s.keys - s.fresh) / (unsigned)p.page_size, stop = pages_of(p, s.keys);
  bool shared = false;
  for (int j = threadIdx.x / 32; j < a.batch; j += WARPS) {
    Sequence other = sequence_at(a, j);
    int count = other.valid ? pages_of(p, other.keys) : 0;
    for (int written = first; written < stop; ++written) {
      i64 page = page_id(p, s.row, written);
      _Pragma("unroll 4") for (int i = threadIdx.x % 32; i < count; i += 32)
        shared |= (page_id(p, other.row, i) == page) & (j != index || i != written);
    }
  }
  return shared;
}

// Sets the results of tokens first..stop-1, as the `part`-th of `parts` blocks. A warp takes a head at a time.
DEVICE void fill(const DescribeArgs& a, int index, i64 first, i64 stop, bool bad, i64 part, i64 parts) {
  int lane = threadIdx.x % 32;
  for (i64 i = part * WARPS + threadIdx.x / 32; i < (stop - first) * a.n_heads; i += parts * WARPS) {
    int token = first + i / a.n_heads, head = i % a.n_heads;
    u8* at = head_at(a.out, index, token, head);
    for (int d = lane; d < a.head_dim; d += 32) store_float(at + d * a.out.dim_stride, a.out.dtype, bad ? NOT_A_NUMBER : 0.f);
    if (lane == 0 && a.lse.data) *(float*)head_at(a.lse, index, token, head) = bad ? NOT_A_NUMBER : -INFINITE;
  }
}

KERNEL __launch_bounds__(THREADS, 1) describe(const DescribeLaunch launch) {
  follow_previous_kernel();
  const DescribeArgs& a = launch.call;
  int index = blockIdx.x / (unsigned)launch.parts, part = blockIdx.x % (unsigned)launch.parts;
  bool packed = a.cu_seqlens.data, paged = a.pages.copy;
  const Sequence s = sequence_at(a, index);

  bool bad = !s.valid;
  if (a.rows.data && a.given) bad |= row_is_repeated(a, index, s.row);
  if (s.valid && paged) bad |= pages_are_outside(a.pages, index, s, part == 0);
  if (s.valid && paged && s.fresh) bad |= writes_a_shared_page(a, index, s);
  int mine = (bad ? BAD_SEQUENCE : 0) | (packed && offsets_are_bad(a) ? BAD_OFFSETS : 0);

  int* shared = (int*)shared_memory();
  if (threadIdx.x == 0) *shared = 0;
  __syncthreads();
  if (mine) atomicOr(shared, mine);
  __syncthreads();
  int faults = *shared;

  if (threadIdx.x == 0 && part == 0) {
    Line line = {paged ? index : (int)s.row, (int)s.start, (int)s.queries, (int)s.keys, (int)s.fresh, (int)s.q_position, (int)s.k_position};
    ((Line*)a.sequences)[index] = faults ? Line{} : line;
  }
  if (!packed) {
    fill(a, index, faults ? 0 : s.queries, a.tokens, faults, part, launch.parts);
  } else if (faults & BAD_OFFSETS) {  // then no token is known to belong to any sequence
    fill(a, 0, 0, a.tokens, true, blockIdx.x, gridDim.x);
  } else {
    if (faults) fill(a, 0, s.start, s.start + s.queries, true, part, launch.parts);
    fill(a, 0, integer_at(a.cu_seqlens, a.batch), a.tokens, false, blockIdx.x, gridDim.x);
  }
}
