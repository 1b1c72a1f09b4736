#include <cstring>

#include "cpu/runtime.h"

namespace pinion::cpu {

static void copy_block(const void* context, int64_t task) {
  const auto& a = *static_cast<const CopyArgs*>(context);
  char* slab = a.pool + task / a.count * a.slab_stride;
  const int32_t* pair = a.pairs + task % a.count * 2;
  std::memmove(slab + pair[1] * a.block_stride, slab + pair[0] * a.block_stride, a.block_bytes);
}

void copy_blocks(const CopyArgs& a) {
  const int64_t tasks = int64_t{a.slabs} * a.count;
  run_tasks(tasks, tasks * a.block_bytes / sizeof(float), copy_block, &a);
}

}  // namespace pinion::cpu
