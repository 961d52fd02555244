// A GPU with one multiprocessor. Each CUDA thread is a fiber that runs until it must wait for others.
//
// Kernels are compiled with -fsanitize=kernel-address, which makes g++ call the hooks at the end of this file
// before every access to memory. They check bounds and alignment, and keep a record of shared memory from
// which they report any two accesses by different threads, one a write, with no barrier between them.
#include "machine.h"

#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace machine {

Index thread_id, block_id, block_size, grid_size;

namespace {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 64 << 10, MAX_SHARED = 228 << 10, POISON = 0xFF;  // NaN in any float

enum State { RUNNABLE, AT_BARRIER, IN_WARP, FINISHED };
enum Operation { SHUFFLE, MMA, LOAD_MATRICES, WARP_BARRIER };

struct Copy {
  char* target;
  const char* source;  // null for zeros
  int bytes, group;
};

struct Fiber {
  jmp_buf context;
  bool started;
  bool early;  // the previous kernel may still be running
  State state;
  std::deque<Copy> copies;
  int groups;  // committed so far
  // The warp-wide operation that it waits in.
  Operation operation;
  int option;
  uint64_t value;
  const void* row;
  unsigned a[4], b[2], *matrices;
  float* c;
};

// The last accesses to a byte of shared memory, and when they came. Time advances at every barrier.
struct Record {
  uint64_t written, read;
  int16_t writer, reader;  // a thread, or that plus SEVERAL_LANES for several of its warp, or SEVERAL_WARPS
  bool in_flight;
};

constexpr int SEVERAL_LANES = MAX_THREADS, SEVERAL_WARPS = -1;

struct Region {
  uintptr_t start, stop;
};

Fiber fibers[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES], shared[MAX_SHARED];
Record records[MAX_SHARED];
uint64_t now, block_synchronized, warp_synchronized[MAX_THREADS / 32];
bool voted, vote_result;
size_t shared_bytes;
std::vector<Region> regions;
jmp_buf scheduler, failure;
char message[256];
void (*kernel)(const void*);
const void* arguments;

[[noreturn]] void fail(const char* what, long detail = 0) {
  snprintf(message, sizeof message, "%s (%ld) in block %u, thread %u", what, detail, block_id.x, thread_id.x);
  _longjmp(failure, 1);
}

void wait_as(State state) {
  Fiber& self = fibers[thread_id.x];
  self.state = state;
  if (!_setjmp(self.context)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (;;) {
    kernel(arguments);
    if (!fibers[thread_id.x].copies.empty()) fail("a thread exited with cp.async in flight");
    if (fibers[thread_id.x].early) fail("a thread exited without waiting for the previous kernel");
    wait_as(FINISHED);
  }
}

void resume(int thread) {
  thread_id.x = thread;
  Fiber& fiber = fibers[thread];
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.context, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[thread], context.uc_stack.ss_size = STACK_BYTES, context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

bool in_shared(const void* at) { return (uintptr_t)at - (uintptr_t)shared < MAX_SHARED; }

bool in_my_warp(int other) { return other != SEVERAL_WARPS && other % SEVERAL_LANES / 32 == (int)thread_id.x / 32; }

// Whether no barrier orders this thread after what `other` did at `time`.
bool races_with(int other, uint64_t time) {
  if (time < block_synchronized || other == (int)thread_id.x) return false;
  return !in_my_warp(other) || time >= warp_synchronized[thread_id.x / 32];
}

void touch_shared(const void* at, size_t size, bool write) {
  size_t offset = (const char*)at - shared;
  if (!in_shared(at) || offset + size > shared_bytes) fail("out of bounds in shared memory", offset);
  int self = thread_id.x;
  for (Record* r = records + offset; r < records + offset + size; ++r) {
    if (r->in_flight) fail("shared memory was used before its cp.async was waited for", r - records);
    if (races_with(r->writer, r->written)) fail("race: no barrier since another thread's write", r - records);
    bool read_by_another = races_with(r->reader, r->read);
    if (write && read_by_another) fail("race: no barrier since another thread's read", r - records);
    if (write) r->written = now, r->writer = self;
    else r->read = now, r->reader = !read_by_another ? self : in_my_warp(r->reader) ? self + SEVERAL_LANES : SEVERAL_WARPS;
  }
}

void touch_global(const void* at, size_t size) {
  for (const Region& region : regions)
    if ((uintptr_t)at >= region.start && (uintptr_t)at + size <= region.stop) return;
  fail("out of bounds in global memory", size);
}

void check_aligned(const void* at, size_t alignment) {
  if ((uintptr_t)at % alignment) fail("misaligned access", alignment);
}

inline void touch(const void* at, size_t size, size_t alignment, bool write) {
  if ((uintptr_t)at - (uintptr_t)stacks[thread_id.x] < STACK_BYTES) return;
  if (at == &thread_id || at == &block_id || at == &block_size || at == &grid_size) return;
  check_aligned(at, alignment);
  if (fibers[thread_id.x].early && !in_shared(at)) fail("global memory was used before the previous kernel had ended");
  in_shared(at) ? touch_shared(at, size, write) : touch_global(at, size);
}

float element(unsigned pair, int index, bool bfloat) { return to_float(pair >> 16 * index, bfloat); }

void multiply(Fiber* warp, bool bfloat) {
  float a[16][16], b[8][16];
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0, g = lane / 4, k = lane % 4 * 2; i < 2; ++i) {
      for (int r = 0; r < 4; ++r) a[g + r % 2 * 8][k + r / 2 * 8 + i] = element(warp[lane].a[r], i, bfloat);
      for (int r = 0; r < 2; ++r) b[g][k + r * 8 + i] = element(warp[lane].b[r], i, bfloat);
    }
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) {
      const float *row = a[lane / 4 + i / 2 * 8], *column = b[lane % 4 * 2 + i % 2];
      warp[lane].c[i] = std::inner_product(row, row + 16, column, warp[lane].c[i]);
    }
}

// Carries out the operation that a whole warp waits in, if it does.
bool complete(Fiber* warp) {
  if (!std::all_of(warp, warp + 32, [](const Fiber& f) { return f.state == IN_WARP; })) return false;
  Operation operation = warp->operation;
  uint64_t values[32];
  for (int lane = 0; lane < 32; ++lane) {
    if (warp[lane].operation != operation) fail("the lanes of a warp diverged at a warp-wide operation");
    values[lane] = warp[lane].value, warp[lane].state = RUNNABLE;
  }
  if (operation == WARP_BARRIER) warp_synchronized[(warp - fibers) / 32] = ++now;
  if (operation == MMA) multiply(warp, warp->option);
  for (int lane = 0; lane < 32; ++lane) {
    if (operation == SHUFFLE) warp[lane].value = values[warp[lane].option];
    for (int m = 0; m < 4 && operation == LOAD_MATRICES; ++m) {
      auto at = [&](int row, int col) { return (unsigned)((const uint16_t*)warp[8 * m + row].row)[col]; };
      int g = lane / 4, t = lane % 4 * 2;
      warp[lane].matrices[m] = warp->option ? at(t, g) | at(t + 1, g) << 16 : at(g, t) | at(g, t + 1) << 16;
    }
  }
  return true;
}

void join_warp(Operation operation, int option) {
  fibers[thread_id.x].operation = operation, fibers[thread_id.x].option = option;
  wait_as(IN_WARP);
}

std::vector<int> ordered(int count, int order, std::mt19937& random) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order % 3 == 1) std::reverse(indices.begin(), indices.end());
  if (order % 3 == 2) std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

// Each warp runs alone as far as the next barrier, which is as far apart as warps can drift.
void run_block(const std::vector<int>& warps, const std::vector<int>& lanes) {
  int threads = block_size.x;
  memset(shared, POISON, shared_bytes);
  for (int i = 0; i < threads; ++i) fibers[i].state = RUNNABLE, fibers[i].groups = 0;
  for (int finished = 0; finished < threads;) {
    block_synchronized = ++now;
    vote_result = std::exchange(voted, false);
    for (int warp : warps) {
      do {
        for (int lane : lanes)
          if (fibers[32 * warp + lane].state == RUNNABLE) resume(32 * warp + lane);
      } while (complete(fibers + 32 * warp));
    }
    finished = 0;
    for (int i = 0; i < threads; ++i) {
      if (fibers[i].state == IN_WARP) fail("only part of a warp reached a warp-wide operation", i);
      if (fibers[i].state == FINISHED) ++finished;
      else fibers[i].state = RUNNABLE;
    }
    if (finished && finished < threads) fail("only part of a block reached a barrier", finished);
  }
}

}  // namespace

char* shared_memory() { return shared; }

bool barrier(bool vote) {
  voted |= vote;
  wait_as(AT_BARRIER);
  return vote_result;
}

void warp_barrier() { join_warp(WARP_BARRIER, 0); }

// Until it waits, such a thread may reach global memory only by cp.async and prefetch, as weights are read.
void start_early() { fibers[thread_id.x].early = true; }

void wait_for_previous_kernel() { fibers[thread_id.x].early = false; }

void prefetch(const void* global, unsigned bytes) {
  check_aligned(global, 16);
  check_aligned((const char*)global + bytes, 16);
  touch_global(global, bytes);
}

unsigned long long shuffle(unsigned mask, unsigned long long value, int lane) {
  if (mask != 0xFFFFFFFFu || lane < 0 || lane > 31) fail("unsupported shuffle", lane);
  fibers[thread_id.x].value = value;
  join_warp(SHUFFLE, lane);
  return fibers[thread_id.x].value;
}

void mma(float* c, const unsigned* a, unsigned b0, unsigned b1, bool bfloat) {
  Fiber& self = fibers[thread_id.x];
  std::copy_n(a, 4, self.a);
  self.b[0] = b0, self.b[1] = b1, self.c = c;
  join_warp(MMA, bfloat);
}

void load_matrices(unsigned* m, const void* row, bool transposed) {
  check_aligned(row, 16);
  touch_shared(row, 16, false);
  fibers[thread_id.x].matrices = m, fibers[thread_id.x].row = row;
  join_warp(LOAD_MATRICES, transposed);
}

// The copy may land at any time until its wait, so its target counts as written at both ends.
void copy_async(void* target, const void* source, int bytes, bool valid) {
  check_aligned(target, bytes);
  check_aligned(source, bytes);
  if (valid) touch_global(source, bytes);
  touch_shared(target, bytes, true);
  memset(target, POISON, bytes);
  for (int i = 0; i < bytes; ++i) records[(char*)target - shared + i].in_flight = true;
  Fiber& self = fibers[thread_id.x];
  self.copies.push_back({(char*)target, valid ? (const char*)source : nullptr, bytes, self.groups});
}

void commit_copies() { ++fibers[thread_id.x].groups; }

void wait_for_copies(int pending) {
  Fiber& self = fibers[thread_id.x];
  for (; !self.copies.empty() && self.copies.front().group < self.groups - pending; self.copies.pop_front()) {
    const Copy& copy = self.copies.front();
    for (int i = 0; i < copy.bytes; ++i) records[copy.target - shared + i].in_flight = false;
    touch_shared(copy.target, copy.bytes, true);
    copy.source ? memcpy(copy.target, copy.source, copy.bytes) : memset(copy.target, 0, copy.bytes);
  }
}

float to_float(unsigned short bits, bool bfloat) {
  if (bfloat) return __builtin_bit_cast(float, (unsigned)bits << 16);
  unsigned sign = (bits & 0x8000u) << 16, rest = bits & 0x7FFF;
  float size = rest >= 0x7C00  ? (rest > 0x7C00 ? NAN : HUGE_VALF)
               : rest < 0x400 ? rest * 0x1p-24f
                              : __builtin_bit_cast(float, (rest << 13) + (112u << 23));
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, size) | sign);
}

unsigned short from_float(float value, bool bfloat) {
  if (!bfloat) return __builtin_bit_cast(unsigned short, (_Float16)value);
  unsigned bits = __builtin_bit_cast(unsigned, value), low = bits & 0xFFFF;
  return value != value ? 0x7FFF : (bits >> 16) + (low > 0x8000 || (low == 0x8000 && bits >> 16 & 1));
}

// Returns null, or what went wrong. `bounds` lists the start and stop of each allocation that may be touched.
extern "C" const char* launch(void (*entry)(const void*), const void* args, int blocks, int threads, int bytes,
                              const uintptr_t* bounds, int count, int order) {
  kernel = entry, arguments = args, grid_size.x = blocks, block_size.x = threads, shared_bytes = bytes;
  regions.assign((const Region*)bounds, (const Region*)bounds + count);
  if (_setjmp(failure)) {
    for (Fiber& fiber : fibers) fiber.started = fiber.early = false, fiber.copies.clear();
    for (Record& record : records) record.in_flight = false;
    voted = false;
    return message;
  }
  std::mt19937 random(order);
  for (int block : ordered(blocks, order, random)) {
    block_id.x = block;
    run_block(ordered(threads / 32, order, random), ordered(32, order, random));
  }
  return nullptr;
}

#define HOOKS(SIZE)                                                                              \
  extern "C" void __asan_load##SIZE##_noabort(const void* at) { touch(at, SIZE, SIZE, false); } \
  extern "C" void __asan_store##SIZE##_noabort(const void* at) { touch(at, SIZE, SIZE, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __asan_loadN_noabort(const void* at, size_t size) { touch(at, size, 1, false); }
extern "C" void __asan_storeN_noabort(const void* at, size_t size) { touch(at, size, 1, true); }
extern "C" void __asan_handle_no_return() {}

}  // namespace machine
