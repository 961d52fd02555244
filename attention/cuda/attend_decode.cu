// Attention for a few queries a sequence, which memory bandwidth limits.
//
// The grid is persistent, and work_list.cuh gives each block an equal stretch of the batch's keys. Each warp
// takes KEYS keys of every tile through a ring of its own, so warps meet only at the end of a task, to merge their
// softmax states in order. If a strip is shared, the last block to finish it merges the blocks' states, in order.
constexpr int WARPS = THREADS / 32, TILE_KEYS = WARPS * KEYS, BANDS = 1, SLICES = 1;

#include "append.cuh"
#include "products.cuh"
#include "work_list.cuh"

struct Stage {
  KeyTile k;
  ValueTile v;
#if INT8
  TileMeta meta;
#endif
};

// A row's weighted sums, and its largest logit and sum of terms.
struct alignas(16) State {
  float weighted[VALUE_DIM];
  float2 softmax;
};

struct Shared {
  QueryRow q[STRIP_ROWS];
  union {
    Stage ring[STAGES];
    State states[STRIP_ROWS];  // once the ring is done with
  } warps[WARPS];
};

static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(State) == 4 * (VALUE_DIM + 4));

DEVICE Block block_of(const AttendArgs& a, const Task& task) {
  Block b;
  b.line = ((const Line*)a.sequences)[task.sequence];
  int rows = b.line.queries * (int)a.group, each_head = strips_a_head(rows);
  b.index = task.sequence, b.head = task.strip / each_head;
  b.first = task.strip % each_head * STRIP_ROWS, b.rows = lesser(rows - b.first, STRIP_ROWS);
  const Keys keys = visible_to_any(a, b);
  b.keys = {greater(keys.lo, task.first_tile * TILE_KEYS), (int)lesser((i64)keys.hi, (i64)task.stop_tile * TILE_KEYS)};
  b.parts = nullptr;
  return b;
}

// Appends the new keys that lie in the task's tiles. If a head has two strips, both write the same bytes.
DEVICE void append_own_keys(AppendArgs a, const Task& task, const Block& b) {
  a.k.dtype = a.v.dtype = DTYPE;  // as they already are, but now the compiler knows
  a.store.k.dtype = a.store.v.dtype = INT8 ? I8 : DTYPE;
  int old = b.line.keys - b.line.fresh, first = greater(task.first_tile * TILE_KEYS - old, 0);
  int stop = lesser((i64)task.stop_tile * TILE_KEYS - old, (i64)b.line.fresh);
  if (first >= stop) return;
  ROLLED for (int token = first + threadIdx.x / 32; token < stop; token += WARPS) append_head<DIM / 32>(a, b.line, b.index, token, b.head);
  __syncthreads();
}

DEVICE void fetch(const Store& s, const Block& b, int base, Stage& stage) {
  int lane = opaque(threadIdx.x % 32);
  if (base < b.keys.hi) {
    fetch_tile<32>(s, s.k, s.head_dim, b, base, lane, stage.k);
    fetch_tile<32>(s, s.v, s.value_dim, b, base, lane, stage.v);
#if INT8
    fetch_meta<32>(s, b, base, lane, stage.meta);
#endif
  }
  commit_copies();
}

// Leaves the states of the block's rows over this warp's keys in shared memory.
DEVICE void attend(const AttendArgs& a, const Block& b, Shared& shared) {
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int start = b.keys.lo < b.keys.hi ? (b.keys.lo / KEYS + warp) * KEYS : b.keys.hi;
  auto& mine = shared.warps[warp];
  ROLLED for (int slot = 0; slot < STAGES; ++slot) fetch(a.store, b, start + slot * TILE_KEYS, mine.ring[slot]);
  load_queries<THREADS>(a, b, opaque(threadIdx.x), shared.q);
  __syncthreads();

  const Keys whole = visible_to_all(a, b);
  Band band[1];
  ROLLED for (int base = start, slot = 0; base < b.keys.hi; base += TILE_KEYS, slot = slot == STAGES - 1 ? 0 : slot + 1) {
    Stage& stage = mine.ring[slot];
    wait_for_copies<STAGES - 1>();
    __syncwarp();  // the stage has landed for every lane
    Scores scores[1] = {};
    score(scores, shared.q, stage.k);
    bool at_edge = base < whole.lo || base + KEYS > whole.hi;
#if INT8
    band->exponentiate(*scores, a, b, 0, base, at_edge, shared.q, &stage.meta);
#else
    band->exponentiate(*scores, a, b, 0, base, at_edge);
#endif
    band->shrink();
    weigh(band, scores, stage.v);
    __syncwarp();  // every lane is done with it
    fetch(a.store, b, base + STAGES * TILE_KEYS, stage);
  }

  UNROLL for (int r = 0; r < 2; ++r) {
    const Softmax softmax = band->final_state(a, r);
    if (8 * r + lane / 4 >= b.rows) continue;
    State& state = mine.states[8 * r + lane / 4];
    if (lane % 4 == 0) state.softmax = {softmax.largest, softmax.sum};
    UNROLL for (int i = 0; i < VALUE_DIM / 4; ++i)
      state.weighted[output_channel(i / 2, lane % 4 * 2 + i % 2)] = band->weighted[i / 2][2 * r + i % 2] * Band::VALUE_GAIN;
  }
}

DEVICE void write_quad(const AttendArgs& a, const Block& b, int row, int d, Softmax softmax, const Quad& weighted) {
  Writer write(a, b, row, softmax, d == 0);
  write.dtype = DTYPE;  // as it already is, but now the compiler knows
  UNROLL for (int i = 0; i < 4; ++i) write(d + i, weighted[i]);
}

// A thread merges four channels of a row: first over the warps, and then, if it comes to that, over the blocks.
DEVICE void merge(const DecodeArgs& p, const Task& task, const Block& b, const Shared& shared) {
  auto part = [&](int block, int row) { return (State*)p.parts + (2 * block + (block == task.first_block)) * STRIP_ROWS + row; };
  ROLLED for (int i = 4 * threadIdx.x; i < b.rows * VALUE_DIM; i += 4 * THREADS) {
    int row = i / VALUE_DIM, d = i % VALUE_DIM;
    Softmax softmax;
    Quad weighted = {};
    UNROLL for (int warp = 0; warp < WARPS; ++warp) {
      const State& state = shared.warps[warp].states[row];
      softmax.fold(state.softmax, *(const float4*)&state.weighted[d], weighted);
    }
    if (task.blocks == 1) {
      write_quad(p.call, b, row, d, softmax, weighted);
    } else {
      store_quad((u8*)&part(blockIdx.x, row)->weighted[d], F32, weighted);
      if (d == 0) part(blockIdx.x, row)->softmax = {softmax.largest, softmax.sum};
    }
  }
  if (task.blocks == 1 || !arrives_last(p.counters + task.first_block, task.blocks)) return;

  constexpr int AT_ONCE = 12;  // blocks whose states are in flight together
  ROLLED for (int i = 4 * threadIdx.x; i < b.rows * VALUE_DIM; i += 4 * THREADS) {
    int row = i / VALUE_DIM, d = i % VALUE_DIM;
    Softmax softmax;
    Quad weighted = {};
    ROLLED for (int first = 0; first < task.blocks; first += AT_ONCE) {
      float2 softmaxes[AT_ONCE];
      float4 values[AT_ONCE];
      UNROLL for (int j = 0; j < AT_ONCE; ++j) {
        const State* state = part(task.first_block + lesser(first + j, task.blocks - 1), row);
        softmaxes[j] = load_fresh(&state->softmax), values[j] = load_fresh((const float4*)&state->weighted[d]);
      }
      UNROLL for (int j = 0; j < AT_ONCE; ++j)
        if (first + j < task.blocks) softmax.fold(softmaxes[j], values[j], weighted);
    }
    write_quad(p.call, b, row, d, softmax, weighted);
  }
}

KERNEL __launch_bounds__(THREADS, 2) attend_decode(const DecodeArgs p) {
  follow_previous_kernel();
  Shared& shared = *(Shared*)shared_memory();
  WorkList list(p);
  for (Task task; list.take(p, task);) {
    const Block b = block_of(p.call, task);
    if (p.append.tokens) append_own_keys(p.append, task, b);
    if (b.rows) attend(p.call, b, shared);
    __syncthreads();  // every warp has left its states
    merge(p, task, b, shared);
    __syncthreads();  // and all have been read
  }
}
