// A copy of each row of logits, with its biases and penalties. A block owns CHUNK logits: it copies them, and
// then looks through the row's edits for those that are its own.
#include "common.cuh"

struct EditArgs {
  float *logits, *out;
  int* edits;
  i64 rows, width;
};

struct Edit {
  int token;
  float bias, penalty;
};

KERNEL __launch_bounds__(THREADS) edit_logits(const EditArgs a) {
  unsigned chunks = ceil_div((unsigned)a.width, (unsigned)CHUNK);
  i64 row = blockIdx.x / chunks;
  i64 first = blockIdx.x % chunks * (i64)CHUNK, stop = lesser(first + CHUNK, a.width);
  const float* logits = a.logits + row * a.width;
  float* out = a.out + row * a.width;
  for (i64 token = first + threadIdx.x; token < stop; token += THREADS) out[token] = logits[token];
  __syncthreads();

  const Edit* edits = (const Edit*)(a.edits + a.rows + 1);
  for (int i = a.edits[row] + threadIdx.x; i < a.edits[row + 1]; i += THREADS) {
    Edit edit = edits[i];
    if (edit.token < first || edit.token >= stop) continue;
    float biased = logits[edit.token] + edit.bias;
    out[edit.token] = biased < 0 ? biased * edit.penalty : biased / edit.penalty;
  }
}
