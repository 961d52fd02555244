// Rows of floats into the rotated basis, or back. A thread owns four elements.
#include "args.cuh"
#include "rotation.cuh"

KERNEL __launch_bounds__(THREADS) rotate(const RotateArgs a) {
  const QuadOfGrid at(a.k);
  Quad x;
  load_floats(x, a.x.dtype, [&](int i) { return element_at(a.x, lesser(at.row, a.rows - 1), lesser(at.col + i, a.k - 1)); });
  rotate_quad(x, at.col, a.k, a.inverse);
  UNROLL for (int i = 0; i < 4; ++i)
    if (at.row < a.rows && at.col + i < a.k) store(a.out, at.row, at.col + i, x[i]);
}
