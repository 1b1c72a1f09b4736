// What the per-instruction-set files export, and the services they get from baseline code.
#pragma once

#include "common/arguments.h"

namespace pinion::cpu {

struct Kernels {
  void (*attention)(const AttentionArgs&);
  void (*rope_cache)(const RopeCacheArgs&);
  void (*norm)(const NormArgs&);
  void (*activation)(const ActivationArgs&);
};

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

// Calls `task(context, i)` for each i below `count`. Threads take tasks in order as they fall idle.
// `cost` is the whole job's size in elements touched: small jobs stay on the calling thread.
void run_tasks(int64_t count, int64_t cost, void (*task)(const void*, int64_t), const void* context);

// These refuse indices that are out of range, which only the CPU can do without waiting for a device.
void check_indices(const AttentionArgs&);
void check_indices(const RopeCacheArgs&);
void check_indices(const CopyArgs&);

void copy_blocks(const CopyArgs&);

}  // namespace pinion::cpu
