// What an emulated kernel can ask of the emulated GPU.
#pragma once

namespace machine {

struct Index {
  unsigned x;
};

extern Index thread_id, block_id, block_size, grid_size;

char* shared_memory();
bool barrier(bool vote);  // whether any thread voted
void warp_barrier();
void start_early();
void wait_for_previous_kernel();
void prefetch(const void* global, unsigned bytes);
unsigned long long shuffle(unsigned mask, unsigned long long value, int lane);
void mma(float* c, const unsigned* a, unsigned b0, unsigned b1, bool bfloat);
void load_matrices(unsigned* m, const void* row, bool transposed);
void copy_async(void* shared, const void* global, int bytes, bool valid);
void commit_copies();
void wait_for_copies(int pending);
float to_float(unsigned short bits, bool bfloat);
unsigned short from_float(float value, bool bfloat);

}  // namespace machine
