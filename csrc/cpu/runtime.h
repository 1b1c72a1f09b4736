// What the per-instruction-set files export, and the services they get from baseline code.
#pragma once

#include "common/arguments.h"
#include "common/low_rank.h"

namespace pinion::cpu {

// Outputs in one panel of a packed matrix. The same for all instruction sets, and PANEL in engine/native/ops.py.
constexpr int kPanel = 16;

// `panels` is [outputs / kPanel rounded up, inputs, kPanel]. The rest is float32, and `bias` may be null.
struct LinearArgs {
  DType weight_type;
  float* out;
  Rows x;
  const void* panels;
  const float* bias;
  int rows, inputs, outputs;
};

// The bytes of a mailbox that come before its two slots.
constexpr int kMailboxHeader = 128;

// Sums `data` over the ranks in place, or if `gathered` is not null, stacks the ranks' data there.
struct CollectiveArgs {
  DType dtype;
  char *mailboxes, *data, *gathered;
  int64_t bytes, mailbox_bytes;
  int rank, ranks;
};

struct SumArgs {
  DType dtype;
  void* out;
  Rows rows;
  int count, size;
};

struct Kernels {
  void (*attention)(const AttentionArgs&);
  void (*rope_cache)(const RopeCacheArgs&);
  void (*norm)(const NormArgs&);
  void (*activation)(const ActivationArgs&);
  void (*linear)(const LinearArgs&);
  void (*sum)(const SumArgs&);
  void (*sample)(const SampleArgs&);
  void (*penalise)(const PenaltyArgs&);
  void (*score)(const ScoreArgs&);
  void (*low_rank)(const LowRankArgs&);
};

namespace portable {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

const Kernels& selected_kernels();

// Calls `task(context, i)` for each i below `count`. Threads take tasks in order as they fall idle.
// `cost` is the whole job's size in elements touched: small jobs stay on the calling thread.
void run_tasks(int64_t count, int64_t cost, void (*task)(const void*, int64_t), const void* context);

int thread_count();

// These refuse indices that are out of range, which only the CPU can do without waiting for a device.
void check_indices(const AttentionArgs&);
void check_indices(const RopeCacheArgs&);
void check_indices(const CopyArgs&);
void check_indices(const PenaltyArgs&);

void copy_blocks(const CopyArgs&);
void collective(const CollectiveArgs&, const Kernels&);

}  // namespace pinion::cpu
