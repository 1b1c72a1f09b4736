// What the per-instruction-set files export, and the services they get from baseline code.
#pragma once

#include "common/arguments.h"
#include "common/low_rank.h"
#include "common/recurrent.h"

namespace pinion::cpu {

// Outputs in one panel of a packed matrix. The same for all instruction sets, and PANEL in engine/native/ops.py.
constexpr int kPanel = 16;

// A narrow matrix has its inputs, and those that share a scale, in multiples of this: BLOCK in formats/quantised.py.
constexpr int kBlock = 32;

// What a panel holds: plain weights, or 32-bit words with several of one output. In the order of CODINGS in ops.py.
enum class Coding { BFloat16, Fp8, Int8, Int4, Fp4, Plain };

constexpr int bits_of(Coding coding) {
  return coding == Coding::BFloat16 ? 16 : coding == Coding::Int4 || coding == Coding::Fp4 ? 4 : 8;
}

// All three tables are [outputs / kPanel rounded up, *, kPanel]. `scales` and `zeros` may be null.
struct Matrix {
  Coding coding;
  DType type;  // Of plain weights, or else of the scales.
  const char* panels;
  const void* scales;
  const BFloat* zeros;
  int inputs, outputs, bits, group;
};

// `bias` may be null.
struct LinearArgs {
  Matrix matrix;
  DType dtype;
  void* out;
  Rows x;
  const float* bias;
  int rows;
  bool rounds_inputs;
};

struct LookupArgs {
  Matrix matrix;
  DType dtype;
  void* out;
  const int32_t* indices;
  int count;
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
  void (*lookup)(const LookupArgs&);
  void (*sum)(const SumArgs&);
  void (*sample)(const SampleArgs&);
  void (*penalise)(const PenaltyArgs&);
  void (*score)(const ScoreArgs&);
  void (*low_rank)(const LowRankArgs&);
  void (*convolution)(const ConvolutionArgs&);
  void (*delta_rule)(const DeltaRuleArgs&);
};

// Extensions of an instruction set bring only the products that they speed up.
using Linear = void(const LinearArgs&);

namespace portable {
extern const Kernels kernels;
Linear integer_linear;
}  // namespace portable
namespace neon {
extern const Kernels kernels;
Linear integer_linear;
}  // namespace neon
namespace neon_dot {
Linear integer_linear;
}
namespace avx2 {
extern const Kernels kernels;
Linear integer_linear;
}  // namespace avx2
namespace avx2_vnni {
Linear integer_linear;
}
namespace avx512 {
extern const Kernels kernels;
Linear integer_linear;
}  // namespace avx512
namespace avx512_vnni {
Linear integer_linear;
}
namespace avx512_bf16 {
Linear bfloat_linear;
}
namespace amx {
Linear integer_linear, bfloat_linear;
}

const Kernels& selected_kernels();

// Takes the fastest arithmetic that the arguments allow and the selected instruction set has.
void linear(const LinearArgs&);

// The calling thread's memory for this use, on a cache line's boundary. It lasts until the thread asks again.
enum class Scratch { Inputs, Sums };
void* scratch(Scratch use, int64_t bytes);

// Calls `task(context, i)` for each i below `count`. Threads take tasks in order as they fall idle.
// `cost` is the whole job's size in elements touched: small jobs stay on the calling thread.
void run_tasks(int64_t count, int64_t cost, void (*task)(const void*, int64_t), const void* context);

int thread_count();

// These refuse indices that are out of range, which only the CPU can do without waiting for a device.
void check_indices(const AttentionArgs&);
void check_indices(const RopeCacheArgs&);
void check_indices(const CopyArgs&);
void check_indices(const PenaltyArgs&);
void check_indices(const LookupArgs&);
void check_indices(const StateMoves&);

void copy_blocks(const CopyArgs&);
void collective(const CollectiveArgs&, const Kernels&);

}  // namespace pinion::cpu
