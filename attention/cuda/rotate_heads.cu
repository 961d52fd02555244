// Rotates tokens by their positions, for `Rotary` itself. A warp owns one head of one token.
#include "args.cuh"
#include "integers.cuh"

struct RotateArgs {
  Heads x, out;
  Integers positions;
  Rope rope;
  i64 table_rows, tokens, n_heads, head_dim;
};

KERNEL __launch_bounds__(THREADS) rotate_heads(const RotateArgs a) {
  follow_previous_kernel();
  i64 task = thread_index() / 32, token = task / a.n_heads;
  if (token >= a.tokens) return;
  int head = task % a.n_heads;
  i64 position = integer_at(a.positions, token);
  bool known = position >= 0 && position < a.table_rows;
  const u8* source = head_at(a.x, 0, token, head);
  u8* target = head_at(a.out, 0, token, head);
  for (int d = threadIdx.x % 32; d < a.head_dim; d += 32)
    store_float(target + d * a.out.dim_stride, a.out.dtype, known ? rotated(a.x, source, d, a.rope, position) : NOT_A_NUMBER);
}
