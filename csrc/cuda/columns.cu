#include "cuda/async_copy.cuh"
#include "cuda/columns.h"
#include "cuda/launch.cuh"

namespace pinion::cuda {

constexpr int kColumnThreads = 256, kPickedRows = 16;

template <class Bits>
__global__ void __launch_bounds__(kColumnThreads) pick_columns_kernel(const PickArgs a, int column_blocks) {
  const int column = blockIdx.x % column_blocks * kColumnThreads + threadIdx.x;
  const int first = blockIdx.x / column_blocks * kPickedRows;
  if (first == 0 && column < a.width) prefetch_line(a.columns + column);
  join_queue();
  if (column >= a.width) return;
  const int source = a.columns[column];
  Bits picked[kPickedRows];
#pragma unroll
  for (int i = 0; i < kPickedRows; ++i) picked[i] = first + i < a.rows ? row<Bits>(a.x, first + i)[source] : 0;
#pragma unroll
  for (int i = 0; i < kPickedRows; ++i) {
    if (first + i < a.rows) row<Bits>(a.out, first + i)[column] = picked[i];
  }
}

void pick_columns(const Queue& queue, const PickArgs& a) {
  const int column_blocks = divide_up(a.width, kColumnThreads), blocks = column_blocks * divide_up(a.rows, kPickedRows);
  a.dtype == DType::Float32 ? launch<pick_columns_kernel<uint32_t>>(queue, blocks, kColumnThreads, a, column_blocks)
                            : launch<pick_columns_kernel<uint16_t>>(queue, blocks, kColumnThreads, a, column_blocks);
}

template <class P>
__global__ void __launch_bounds__(kColumnThreads) gate_heads_kernel(const HeadGateArgs a) {
  const int packs = a.size / P::kSize, column = blockIdx.y * kColumnThreads + threadIdx.x;
  join_queue();
  if (column >= a.heads * packs) return;
  P* const place = packed_row<P>(a.x, blockIdx.x) + column;
  const P x = *place, gates = packed_row<P>(a.gates, blockIdx.x)[column + (column / packs + 1) * packs];
  *place = P::of([&](int i) { return __fdividef(x[i], 1 + __expf(-gates[i])); });
}

void gate_heads(const Queue& queue, const HeadGateArgs& a) {
  with_pack(a.dtype, Alignment(a.dtype).holds(a.x, a.gates, a.size), [&](auto pack) {
    using P = decltype(pack);
    const dim3 grid(a.rows, divide_up(a.heads * a.size / P::kSize, kColumnThreads));
    launch<gate_heads_kernel<P>>(queue, grid, kColumnThreads, a);
  });
}

}  // namespace pinion::cuda
