// Merges the segments of decodes that several blocks shared, as one block would have.
#include "cuda/attention/softmax.cuh"

namespace pinion::cuda {

// A block for each head, and a thread for each pair of columns.
template <class T>
__global__ void __launch_bounds__(kMaxHeadSize / 2) merge_segments_kernel(const AttentionArgs a) {
  const int seq = blockIdx.x / a.heads, head = blockIdx.x % a.heads, column = 2 * threadIdx.x;
  join_queue();
  const int count = divide_up(a.seq_lens[seq], kSegment);
  if (count <= 1) return;
  const auto read = [&](int slot, int at) {
    return *reinterpret_cast<float2*>(segment_record(a, seq, head, slot) + at);
  };
  float2 sums = read(0, column), statistics = read(0, a.head_size);
#pragma unroll 8
  for (int slot = 1; slot < count; ++slot) {
    const float2 more = read(slot, column), later = read(slot, a.head_size);
    const SegmentMerge merge(statistics.x, later.x);
    sums = {merge(sums.x, more.x), merge(sums.y, more.y)}, statistics = {merge.peak, merge(statistics.y, later.y)};
  }
  const float inverse = normaliser(a, head, statistics.x, statistics.y);
  *reinterpret_cast<uint32_t*>(row<T>(a.out, seq) + head * a.head_size + column) =
      narrow_pair<T>(sums.x * inverse, sums.y * inverse);
}

void merge_segments(const Queue& queue, const AttentionArgs& a) {
  with_16_bit_type(a.dtype, [&](auto type) {
    launch<merge_segments_kernel<decltype(type)>>(queue, a.num_decodes * a.heads, a.head_size / 2, a);
  });
}

}  // namespace pinion::cuda
