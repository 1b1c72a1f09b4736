#include "cuda/launch.cuh"

namespace pinion::cuda {

template <class Word>
__global__ void copy_blocks_kernel(const CopyArgs a) {
  join_queue();
  char* slab = a.pool + blockIdx.x / a.count * a.slab_stride;
  const int32_t* pair = a.pairs + blockIdx.x % a.count * 2;
  const Word* from = reinterpret_cast<const Word*>(slab + pair[0] * a.block_stride);
  Word* to = reinterpret_cast<Word*>(slab + pair[1] * a.block_stride);
  for (int64_t i = threadIdx.x; i < a.block_bytes / sizeof(Word); i += blockDim.x) to[i] = from[i];
}

void copy_blocks(const Queue& queue, const CopyArgs& a) {
  constexpr int kThreads = 512;
  const dim3 grid(a.slabs * a.count);
  if ((reinterpret_cast<uintptr_t>(a.pool) | a.slab_stride | a.block_stride | a.block_bytes) % 16 == 0) {
    launch<copy_blocks_kernel<uint4>>(queue, grid, kThreads, a);
  } else {
    launch<copy_blocks_kernel<uint16_t>>(queue, grid, kThreads, a);
  }
}

}  // namespace pinion::cuda
