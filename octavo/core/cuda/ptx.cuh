// All inline PTX, as named functions. The kernels need no CUDA header, so NVRTC needs no toolkit.
#pragma once

#define DEVICE static __device__ __forceinline__

DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

DEVICE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// (value & mask) | bits, in one instruction.
DEVICE unsigned mask_or(unsigned value, unsigned mask, unsigned bits) {
  unsigned result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// `value`, but nothing that depends on it is hoisted out of a loop, where it would take up registers.
DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// 16 read-only bytes that this block will not read again, so they need no room in L1.
DEVICE uint4 load_once(const void* global) {
  uint4 v;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "l"(global));
  return v;
}

// What another block of this kernel has written, which L1 may hold an older copy of.
template <typename T>
DEVICE T load_fresh(const T* global) { return __ldcg(global); }

// Adds one to a counter that wraps from `last` to zero, and returns what it held. Writes that came before are
// visible to whoever counts later.
DEVICE unsigned count_around(int* counter, unsigned last) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last) : "memory");
  return before;
}

// Such a counter, as it stands. What was written before those counts is then visible.
DEVICE unsigned read_count(const int* counter) {
  unsigned count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// From sm_90, a kernel that is launched to start early runs beside the previous one until it waits for it. Every
// thread must wait before it touches memory other than weights, and before it exits. Older chips ignore all three.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts bringing memory into L2. Both ends are aligned to 16 bytes.
DEVICE void prefetch(const void* global, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

#if __CUDA_ARCH__ >= 800

// Two floats as a pair of float16 or bfloat16, `low` in the low half.
template <bool BFLOAT>
DEVICE unsigned pack_pair(float low, float high) {
  unsigned pair;
  if constexpr (BFLOAT) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// sm_80 has no bfloat16 addition, but it has a fused multiply-add.
template <bool BFLOAT>
DEVICE unsigned add_pairs(unsigned a, unsigned b) {
  unsigned sum;
  if constexpr (BFLOAT) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(0x3F803F80u), "r"(b));
  else asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  return sum;
}

// a b + c, in pairs of float16.
DEVICE unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// c (16 x 8) += a (16 x 16) b (16 x 8). Lane 4g + t holds pairs along k:
//   a[0]: row g, k 2t    a[1]: row g + 8, k 2t    a[2]: row g, k 2t + 8    a[3]: row g + 8, k 2t + 8
//   b0: column g, k 2t   b1: column g, k 2t + 8
//   c[0], c[1]: row g, columns 2t and 2t + 1      c[2], c[3]: the same of row g + 8
template <bool BFLOAT>
DEVICE void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define OPERANDS                                                                            \
  " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)
  if constexpr (BFLOAT) asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32" OPERANDS);
  else asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" OPERANDS);
#undef OPERANDS
}

DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Four 8 x 8 matrices of 16-bit values; lane 8i + r points at row r of matrix i. Lane 4g + t receives, in
// m[i], elements 2t and 2t + 1 of row g or, if TRANSPOSED, element g of rows 2t and 2t + 1.
template <bool TRANSPOSED>
DEVICE void load_matrices(unsigned (&m)[4], const void* row) {
#define OPERANDS \
  " {%0, %1, %2, %3}, [%4];" : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory"
  if constexpr (TRANSPOSED) asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16" OPERANDS);
  else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16" OPERANDS);
#undef OPERANDS
}

// Start copying 16 bytes to shared memory, or if not `valid`, zeros; `global` is then not read.
DEVICE void copy_async(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(valid ? 16 : 0)
               : "memory");
}

// The same for one float.
DEVICE void copy_float_async(float* shared, const float* global, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(valid ? 4 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#endif
