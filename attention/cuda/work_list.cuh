// How attend_decode divides a ragged batch evenly among its blocks, from the lengths on the device.
//
// A strip is up to 16 rows of one sequence and key head, over that sequence's tiles of TILE_KEYS keys. All the
// strips lie end to end on one line, and each block takes an equal stretch of it, so a long strip is shared among
// many blocks and short ones go several to a block. Every warp works the list out for itself.
#pragma once
#include "block.cuh"

constexpr int STRIP_ROWS = 16;
constexpr int STRIP_COST = 2;  // a strip takes up this many more places than it has tiles, for starting and ending
constexpr int SHARING_COST = 4;  // tiles that take as long as it does to merge a shared strip

struct DecodeArgs {
  AttendArgs call;
  i64 batch;
  i64 most_rows;  // a sequence with more rows than this is left to another kernel
  float* parts;   // (block, its first or last strip, row, VALUE_DIM + 4): the states of strips that are shared
  int* counters;  // of the blocks that have finished a shared strip, by the block in which it starts
  AppendArgs append;  // if it has `tokens`, each new key is appended by the block that will read it
};

DEVICE int strips_a_head(int rows) { return greater(ceil_div(rows, STRIP_ROWS), 1); }

// The strips of one sequence. Without keys they still have a tile, so that their rows are written, and without
// rows they still exist if there are keys to append.
struct Strips {
  int count = 0, first_tile = 0, tiles = 0;

  __device__ __forceinline__ Strips(const DecodeArgs& p, int sequence) {
    if (sequence >= p.batch) return;
    const Line line = ((const Line*)p.call.sequences)[sequence];
    int rows = line.queries * (int)p.call.group;
    int fresh = p.append.tokens ? line.fresh : 0;
    if (rows + fresh == 0 || rows > p.most_rows) return;
    count = strips_a_head(rows) * (int)p.call.store.n_kv_heads;
    first_tile = lesser(visible(p.call, line, 0).lo, line.keys - fresh) / TILE_KEYS;
    tiles = greater(ceil_div<unsigned>(line.keys, TILE_KEYS) - first_tile, 1u);
  }
};

// A block's part of a strip.
struct Task {
  int sequence, strip;
  int first_tile, stop_tile;
  int first_block, blocks;  // that share the strip
};

struct WorkList {
  i64 share;       // the places of each block
  int pitch;       // the places of every strip, or 0 if each takes its own tiles and STRIP_COST
  int sequence;    // the one that this block has got to,
  i64 start;       // where its strips begin,
  i64 place, end;  // and the places that the block has left

  __device__ __forceinline__ int places(const Strips& strips) const { return pitch ? pitch : strips.tiles + STRIP_COST; }

  __device__ __forceinline__ WorkList(const DecodeArgs& p) {
    choose_share(p);
    place = blockIdx.x * share, end = place + share, start = 0;
    for (sequence = 0; sequence < p.batch; sequence += 32) {
      const Strips strips(p, sequence + threadIdx.x % 32);
      i64 through = start + lanes_running_sum((i64)strips.count * places(strips));
      int lanes_before = lanes_sum((int)(through <= place));
      if (lanes_before) start = __shfl_sync(ALL_LANES, through, lanes_before - 1);
      if (lanes_before < 32) {
        sequence += lanes_before;
        break;
      }
    }
  }

  // If strips are much alike, each is given the places of the longest, so that blocks begin where strips do.
  __device__ __forceinline__ void choose_share(const DecodeArgs& p) {
    int count = 0, longest = 0, blocks = gridDim.x;
    i64 tiles = 0;
    _Pragma("unroll 4") for (int first = 0; first < p.batch; first += 32) {
      const Strips strips(p, first + threadIdx.x % 32);
      count += strips.count, tiles += (i64)strips.count * strips.tiles, longest = greater(longest, strips.tiles);
    }
    count = greater(lanes_sum(count), 1), tiles = lanes_sum(tiles), longest = greater(lanes_max(longest), 1);
    int cuts = longest <= SHARING_COST + 2 ? 1 : greater(lesser(blocks / count, longest / 2), 1);
    int cut_tiles = ceil_div(longest, cuts), strips_each = ceil_div(count, blocks);
    i64 even_share = ceil_div(tiles + (i64)STRIP_COST * count, (i64)blocks);
    bool alike = (i64)strips_each * (cut_tiles + STRIP_COST) <= even_share + STRIP_COST + SHARING_COST;
    share = alike ? (i64)strips_each * cut_tiles : even_share;
    pitch = alike ? cuts * cut_tiles : 0;
  }

  // Takes the block's next task, if it has one.
  __device__ __forceinline__ bool take(const DecodeArgs& p, Task& task) {
    while (place < end && sequence < p.batch) {
      const Strips strips(p, sequence);
      int each = places(strips);
      if (place >= start + (i64)strips.count * each) {
        start += (i64)strips.count * each, ++sequence;
        continue;
      }
      int strip = (place - start) / each;
      i64 strip_start = start + (i64)strip * each;
      int first = place - strip_start, stop = lesser(end - strip_start, (i64)strips.tiles);
      place = strip_start + each;
      if (first >= stop) continue;
      int first_block = strip_start / share, last_block = (strip_start + strips.tiles - 1) / share;
      task = {sequence, strip, strips.first_tile + first, strips.first_tile + stop, first_block, last_block - first_block + 1};
      return true;
    }
    return false;
  }
};
