// Products of 16-bit rows with quantised weights, which are widened in registers to be the tensor cores' left operand.
//
// A block takes a tile of outputs and tokens through all the inputs. Four warps copy a step's inputs at a time into a
// ring of stages, and eight others each sum a strip of 16 outputs. Where a tile has fewer than eight strips, several
// warps share one: each takes a slice of every step, and their sums are added at the end.
#include <climits>

#include "cuda/async_copy.cuh"
#include "cuda/barriers.cuh"
#include "cuda/experts/gate.cuh"
#include "cuda/mma.cuh"
#include "cuda/narrow/codes.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "cuda/hopper.cuh"
#endif

namespace pinion::cuda {

constexpr int kSummers = 256, kCopiers = 128, kMostStages = 12;
constexpr int kPanel = 64, kSlice = 2 * kPanel;  // In inputs. A panel is 128 bytes of a row of x.

// Rows of 16-byte chunks, which change places from row to row to spread over the banks. With 8 chunks, this is the
// swizzle that wgmma reads.
template <int kRows, int kChunks>
struct Grid {
  static constexpr int kPanelChunks = kChunks < 8 ? kChunks : 8, kPanelBytes = kRows * kPanelChunks * 16;
  static constexpr int kBytes = kRows * kChunks * 16;
  uint32_t base;

  __device__ uint32_t chunk(uint32_t r, uint32_t index) const {
    const uint32_t place = (index ^ r / (8 / kPanelChunks)) % kPanelChunks;
    return base + index / kPanelChunks * kPanelBytes + (r * kPanelChunks + place) * 16;
  }

  // The copiers take this many rows in each pass.
  static constexpr int kTall = kCopiers / kChunks;
  __device__ static uint32_t own_row(int pass) { return threadIdx.x / kChunks + pass * kTall; }

  // Fills `kCount` rows from `first` on. What lies past `rows` or `chunks` becomes zeros. `source` gives the row to
  // read in a pass.
  template <int kCount, class Source>
  __device__ void copy(int first, const void* from, uint32_t pitch, int rows, int chunks, const Source& source) const {
    static_assert(kChunks <= kCopiers && kCount % kTall == 0);
    const uint32_t r = own_row(0), index = threadIdx.x % kChunks;
    const int valid = int(index) < chunks ? rows - r : 0;
    const uint64_t column = reinterpret_cast<uint64_t>(from) + index * 16;
#pragma unroll
    for (int i = 0; i < kCount; i += kTall) {
      copy_16_bytes(chunk(r + (first + i) % 8, index) + (first + i) / 8 * 8 * kPanelChunks * 16,
                    column + uint64_t{source(i / kTall)} * pitch, i < valid);
    }
  }
};

template <Code kCode_, int kOutputs_, int kTokens_>
struct Tiling {
  static constexpr Code kCode = kCode_;
  static constexpr int kOutputs = kOutputs_, kTokens = kTokens_;
  static constexpr int kStrips = kOutputs / 16, kSlices = kSummers / 32 / kStrips, kStep = kSlices * kSlice;
  static constexpr int kChunkInputs = has_4_bits(kCode) ? 32 : 16;
  using Inputs = Grid<kTokens, kStep / 8>;
  using Weights = Grid<kOutputs, kStep / kChunkInputs>;
  // A stage holds the inputs, the weights, and [kStep / kUnit, kOutputs] of scales and then of zeros.
  static constexpr int kScaleBytes = kStep / kUnit * kOutputs * 2;
  static constexpr int kStageBytes = Inputs::kBytes + Weights::kBytes + 2 * kScaleBytes;
  using Sums = float[kSlices][kTokens][kOutputs + 4];
  static constexpr int kResident = kTokens > 32 ? 1 : kTokens > 8 ? 2 : 3;  // Blocks that share a multiprocessor.
  static_assert(sizeof(Sums) <= 2 * kStageBytes && kScaleBytes <= kCopiers * 16);
};

struct NarrowLaunch {
  int tokens_each, token_blocks, blocks_each, stages;  // `blocks_each` is of a tile of experts' places.
  uint32_t group_reciprocal;                           // 2^31 over the units in a group.
};

template <class T, class Tile>
class NarrowBlock {
  static constexpr Code kCode = Tile::kCode;
  static constexpr int kOutputs = Tile::kOutputs, kTiles = divide_up(Tile::kTokens, 8);

  struct Stage {
    uint32_t base, barriers;
    __device__ typename Tile::Inputs inputs() const { return {base}; }
    __device__ typename Tile::Weights weights() const { return {base + Tile::Inputs::kBytes}; }
    __device__ uint32_t scales() const { return weights().base + Tile::Weights::kBytes; }
    __device__ Barrier filled() const { return {barriers}; }
    __device__ Barrier drained() const { return {barriers + 8}; }
  };

 public:
  __device__ NarrowBlock(const WideningArgs& a, const NarrowLaunch& plan, char* memory, int index, ExpertTile rows)
      : a_(a),
        plan_(plan),
        memory_(memory),
        width_(a.gated ? kOutputs / 2 : kOutputs),
        first_output_(index / plan.token_blocks * width_),
        first_token_(rows.start + index % plan.token_blocks * plan.tokens_each),
        tokens_(min(plan.tokens_each, rows.start + rows.count - first_token_)),
        above_(rows.expert * a.matrix.outputs) {
    if (threadIdx.x < plan.stages) {
      stage(threadIdx.x).filled().initialise(kCopiers), stage(threadIdx.x).drained().initialise(kSummers / 32);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void copy() const {
    // Nothing writes the weights once they are loaded, so the first of them need not wait.
#pragma unroll 1
    for (int i = 0; i < plan_.stages && i * Tile::kStep < a_.matrix.inputs; ++i)
      copy_weights(stage(i), i * Tile::kStep);
    await_previous_kernel();
    uint32_t rows[Tile::kTokens / Tile::Inputs::kTall];
#pragma unroll
    for (int pass = 0; pass < Tile::kTokens / Tile::Inputs::kTall; ++pass) {
      const int token = first_token_ + min(int(Tile::Inputs::own_row(pass)), tokens_ - 1);
      rows[pass] = a_.sources ? a_.sources[token] : token;
    }
    each_step([&](const Stage& to, int input, int lap) {
      if (lap > 0) to.drained().await(lap - 1), copy_weights(to, input);
      to.inputs().template copy<Tile::kTokens>(0, row<T>(a_.x, 0) + input, 2 * a_.x.stride, tokens_,
                                               (a_.matrix.inputs - input) / 8, [&](int pass) { return rows[pass]; });
      to.filled().arrive_after_copies();
    });
    commit_copies(), await_copies<0>();
  }

  __device__ __forceinline__ void sum() {
    const int warp = __shfl_sync(kWholeWarp, (threadIdx.x - kCopiers) / 32, 0);
    strip_ = warp % Tile::kStrips, slice_ = warp / Tile::kStrips;
    // The shortest products gain from letting the next one fetch its first weights meanwhile.
    if (Tile::kTokens < 8) admit_next_kernel();
    // Asked for now, or they would queue behind that fetch.
    const int own = own_row(), partner = own + (is_paired() ? 1 : a_.gated ? a_.outputs : 0);
    const float scales[] = {a_.matrix.row_scales[own], a_.matrix.row_scales[partner]};
    const T* const bias = static_cast<const T*>(a_.bias);
    if (bias) prefetch_line(bias + own);
    add_steps();
    admit_next_kernel();
    await_previous_kernel();
    write(scales, {bias ? widen(bias[own]) : 0, bias ? widen(bias[partner]) : 0});
  }

 private:
  using Operands = uint32_t[kPanel / 16][4];

  __device__ Stage stage(int index) const {
    const uint32_t base = shared_address(memory_);
    return {base + index * Tile::kStageBytes, base + plan_.stages * Tile::kStageBytes + 16 * index};
  }

  template <class Body>
  __device__ __forceinline__ void each_step(const Body& body) const {
#pragma unroll 1
    for (int input = 0, index = 0, lap = 0; input < a_.matrix.inputs; input += Tile::kStep) {
      body(stage(index), input, lap);
      if (++index == plan_.stages) index = 0, ++lap;
    }
  }

  // A gated tile's upper half has the partners of the lower, unless the matrix has them in pairs.
  __device__ bool is_paired() const { return a_.alpha > 0; }
  __device__ bool is_halved() const { return a_.gated && !is_paired(); }

  // The matrix's row at the start of each half of the tile.
  __device__ int first_row(int half) const {
    return (first_output_ << is_paired()) + half * (is_halved() ? a_.outputs : kOutputs / 2);
  }
  __device__ int rows_left(int half) const {
    return (is_halved() && !half ? a_.outputs : a_.matrix.outputs) - first_row(half);
  }

  // Among all experts' rows, that of the output which this thread writes, or of its gate.
  __device__ int own_row() const {
    return above_ + (min(first_output_ + int(threadIdx.x & (width_ - 1)), a_.outputs - 1) << is_paired());
  }

  __device__ void copy_weights(const Stage& to, int input) const {
    const NarrowMatrix& m = a_.matrix;
    const int64_t pitch = m.inputs / Tile::kChunkInputs * 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint8_t* from = m.codes + (above_ + first_row(half)) * pitch + input / Tile::kChunkInputs * 16;
      to.weights().template copy<kOutputs / 2>(half * kOutputs / 2, from, pitch, rows_left(half),
                                               (m.inputs - input) / Tile::kChunkInputs,
                                               [](int pass) { return Tile::Weights::own_row(pass); });
    }
    const int r = threadIdx.x * kScaleRows % (kOutputs / 2), half = threadIdx.x * kScaleRows / (kOutputs / 2) % 2;
    const int unit = input / kUnit + threadIdx.x * kScaleRows / kOutputs;
    // The first threads copy the scales, and the others the zeros.
    constexpr int kEach = Tile::kScaleBytes / 16;
    static_assert(2 * kEach == kCopiers);
    const int own = unit - (threadIdx.x < kEach ? 0 : Tile::kStep / kUnit);
    if (const T* plane = static_cast<const T*>(threadIdx.x < kEach ? m.scales : m.zeros)) {
      const T* from = plane + __umulhi(2 * own, plan_.group_reciprocal) * m.scale_stride + above_ + first_row(half) + r;
      copy_16_bytes(to.scales() + threadIdx.x * 16, uint64_t(from), r < rows_left(half) && own * kUnit < m.inputs);
    }
  }

  // This warp's weights for one panel of a step.
  __device__ __forceinline__ void widen_panel(Operands& operands, const Stage& from, int panel) const {
    constexpr int kLoads = kPanel / Tile::kChunkInputs / 2;
    constexpr uint32_t kCentre = Pairs<T>::power_of_two(kCode == Code::Int4 ? 3 : 7);
    const uint32_t lane = threadIdx.x % 32;
    // Each has the strip's upper and lower 8 outputs, for one chunk or unit and then the next. As all rows of a matrix
    // of scales are the same 8 outputs, its transpose gives each thread its own scale twice.
    uint32_t codes[kLoads][4], scales[4], zeros[4] = {kCentre, kCentre, kCentre, kCentre};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      load_matrices(codes[i], from.weights().chunk(16 * strip_ + lane % 16, 2 * (kLoads * panel + i) + lane / 16));
    }
    const uint32_t place = from.scales() + 2 * ((2 * panel + lane / 16) * kOutputs + 16 * strip_ + lane / 8 % 2 * 8);
    load_transposed(scales, place);
    if (!is_float(kCode) && a_.matrix.zeros) load_transposed(zeros, place + Tile::kScaleBytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int unit = i / 2, lower = i % 2;
      uint32_t pairs[4];
      if constexpr (has_4_bits(kCode)) {
        decode<T, kCode>(pairs, codes[0][i], scales[i], zeros[i]);
      } else {
        decode<T, kCode>(pairs, {codes[unit][lower], codes[unit][2 + lower]}, scales[i], zeros[i]);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) operands[2 * unit + j / 2][j % 2 * 2 + lower] = pairs[j];
    }
  }

  __device__ __forceinline__ void add_steps() {
    const uint32_t lane = threadIdx.x % 32;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (Tile::kStrips >= 4) {
      // One panel is widened while the one before it is multiplied, so a stage is released during the next step.
      Operands operands[2] = {};
      Barrier previous{};
      each_step([&](const Stage& from, int input, int lap) {
        from.filled().await(lap);
        publish_to_wgmma();
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          const int panel = 2 * slice_ + p;
          widen_panel(operands[p], from, panel);
          pin(operands[p]);
          begin_products();
#pragma unroll
          for (int k = 0; k < kPanel / 16; ++k) {
            multiply<T, true>(sums_, operands[p][k],
                              descriptor(from.inputs(), panel * Tile::Inputs::kPanelBytes + k * 32));
          }
          commit_products();
          await_products<1>();
          if (p == 0 && input > 0 && lane == 0) previous.arrive();
        }
        previous = from.drained();
      });
      await_products<0>();
      return pin(sums_);
    }
#endif
    each_step([&](const Stage& from, int, int lap) {
      from.filled().await(lap);
      Operands operands[2];
#pragma unroll
      for (int p = 0; p < 2; ++p) widen_panel(operands[p], from, 2 * slice_ + p);
#pragma unroll
      for (int unit = 0; unit < kSlice / kUnit; ++unit) {
#pragma unroll
        for (int t = 0; t < kTiles; ++t) {
          uint32_t x[4];
          const uint32_t chunk = slice_ * kSlice / 8 + 4 * unit + lane / 8;
          load_matrices(x, from.inputs().chunk(lane % 8 % Tile::kTokens, chunk) + t * 8 * 128);
          mma<T>(sums_[t], operands[unit / 2][unit % 2 * 2], x[0], x[1]);
          mma<T>(sums_[t], operands[unit / 2][unit % 2 * 2 + 1], x[2], x[3]);
        }
      }
      __syncwarp();
      if (lane == 0) from.drained().arrive();
    });
  }

  // The slices' sums meet in the stages' memory.
  __device__ __forceinline__ void write(const float (&scales)[2], const float (&biases)[2]) {
    const int thread = threadIdx.x - kCopiers, r = thread & (width_ - 1), output = first_output_ + r;
    auto& sums = *reinterpret_cast<typename Tile::Sums*>(memory_);
    sync_barrier(1, kSummers);
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int token = i / 4 * 8 + thread % 4 * 2 + i % 2, place = 16 * strip_ + thread % 32 / 4 + i % 4 / 2 * 8;
      if (Tile::kTokens >= 8 || token < Tile::kTokens) sums[slice_][token][place] = sums_[i / 4][i % 4];
    }
    sync_barrier(1, kSummers);
    if (output >= a_.outputs) return;
#pragma unroll 2
    for (int token = thread / width_; token < tokens_; token += kSummers / width_) {
      const auto total = [&](int half) {
        float sum = 0;
#pragma unroll
        for (int slice = 0; slice < Tile::kSlices; ++slice)
          sum += sums[slice][token][is_paired() ? 2 * r + half : r + half * width_];
        return sum * scales[half] + biases[half];
      };
      float y = total(0);
      if (a_.gated) {
        y = is_paired() ? apply_paired_gate(a_.alpha, a_.limit, y, total(1))
                        : apply_gate(a_.activation, a_.limit, y, total(1));
      }
      static_cast<T*>(a_.out)[int64_t{first_token_ + token} * a_.outputs + output] = narrow<T>(y);
    }
  }

  const WideningArgs& a_;
  const NarrowLaunch& plan_;
  char* const memory_;
  const int width_, first_output_, first_token_, tokens_;
  const int above_;  // The rows of the experts before this one.
  int strip_, slice_;
  float sums_[kTiles][4] = {};
};

template <class T, class Tile>
__global__ void __launch_bounds__(kCopiers + kSummers, Tile::kResident)
    widening_linear_kernel(const WideningArgs a, const NarrowLaunch plan) {
  extern __shared__ __align__(1024) char swizzled[];
  int index = blockIdx.x;
  ExpertTile rows{0, 0, a.rows};
  if (a.tiles) {
    await_previous_kernel();
    rows = a.tiles[index / plan.blocks_each], index %= plan.blocks_each;
    if (index % plan.token_blocks * plan.tokens_each >= rows.count) return;
  }
  NarrowBlock<T, Tile> block(a, plan, swizzled, index, rows);
  __shfl_sync(kWholeWarp, threadIdx.x, 0) < kCopiers ? block.copy() : block.sum();
}

template <class T, Code kCode>
class NarrowLauncher {
 public:
  NarrowLauncher(const Queue& queue, const WideningArgs& a)
      : queue_(queue),
        a_(a),
        multiprocessors_(multiprocessors(queue)),
        shared_bytes_(device_attribute(queue, cudaDevAttrMaxSharedMemoryPerMultiprocessor)) {}

  void run() const {
    // The slices of a step set the order of the sums, and these two tilings have the same.
    if (a_.invariant) return a_.rows <= 32 ? start(Tiling<kCode, 64, 32>{}) : start(Tiling<kCode, 64, 64>{});
    if (a_.rows <= 2) return start(Tiling<kCode, has_4_bits(kCode) ? 32 : 16, 2>{});
    if (a_.rows <= 8) return start(Tiling<kCode, 32, 8>{});
    if (a_.rows <= 16) return start(Tiling<kCode, 32, 16>{});
    int least = INT_MAX;
    each_tiling([&](auto tile, int time) { least = time_of(tile, time) < least ? time_of(tile, time) : least; });
    each_tiling([&](auto tile, int time) {
      if (time_of(tile, time) == least) start(tile), least = -1;
    });
  }

 private:
  // With the microseconds that an H100's multiprocessor spends on a block of 8,192 inputs.
  template <class Body>
  static void each_tiling(const Body& body) {
    body(Tiling<kCode, 32, 16>{}, 9), body(Tiling<kCode, 64, 32>{}, 17), body(Tiling<kCode, 64, 64>{}, 21);
    body(Tiling<kCode, 128, 64>{}, 39), body(Tiling<kCode, 128, 128>{}, 54);
  }

  template <class Tile>
  int blocks(Tile) const {
    return divide_up(a_.matrix.outputs, Tile::kOutputs) * divide_up(a_.rows, Tile::kTokens) * a_.tile_count;
  }

  // The driver keeps 1 KiB of each block's share, and a stage has two barriers.
  template <class Tile>
  int stages(Tile, int sharers) const {
    return (shared_bytes_ / sharers - 1024) / (Tile::kStageBytes + 16);
  }

  template <class Tile>
  int time_of(Tile tile, int block_time) const {
    return stages(tile, 1) < 2 ? INT_MAX : divide_up(blocks(tile), multiprocessors_) * block_time;
  }

  template <class Tile>
  void start(Tile tile) const {
    // A block that has its multiprocessor to itself takes all of the memory. Small ones leave some to the next kernel.
    const int waves = divide_up(blocks(tile), multiprocessors_);
    const bool few = waves <= (Tile::kOutputs < 32 ? 2 : 1);
    const int fit = stages(tile, few ? waves : Tile::kResident + (Tile::kTokens <= 16));
    NarrowLaunch plan{};
    plan.token_blocks = divide_up(a_.rows, Tile::kTokens), plan.tokens_each = divide_up(a_.rows, plan.token_blocks);
    plan.blocks_each = blocks(tile) / a_.tile_count;
    plan.stages = fit < 2 ? 2 : fit < kMostStages ? fit : kMostStages;
    plan.group_reciprocal = 0x7fffffffu / (a_.matrix.group / kUnit) + 1;
    launch_sharing<widening_linear_kernel<T, Tile>, kAllSharedBytes>(queue_, blocks(tile), kCopiers + kSummers,
                                                                     plan.stages * (Tile::kStageBytes + 16), a_, plan);
  }

  const Queue& queue_;
  const WideningArgs& a_;
  const int multiprocessors_, shared_bytes_;
};

void widening_linear(const Queue& queue, const WideningArgs& a) {
  with_16_bit_type(a.dtype, [&](auto type) {
    with_code(a.matrix.code, [&](auto code) { NarrowLauncher<decltype(type), decltype(code)::value>(queue, a).run(); });
  });
}

}  // namespace pinion::cuda
