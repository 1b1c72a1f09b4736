// Collectives between processes that map the same memory.
//
// Each rank has a mailbox that only it writes. In a round, every rank posts a piece, waits for the others and reads all
// of them. Rounds use the two slots in turn: a rank can be at most one round ahead, so one barrier a round is enough.
#include <torch/headeronly/util/Exception.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

#include "cpu/runtime.h"

namespace pinion::cpu {
namespace {

struct Header {
  std::atomic<int64_t> round;
  int64_t bytes[2];
};
static_assert(sizeof(Header) <= kMailboxHeader && std::atomic<int64_t>::is_always_lock_free);

// Yielding lets ranks share a core. There is no time limit, as whatever started the ranks ends them all if one dies.
void wait_for(const Header& peer, int64_t round) {
  using namespace std::chrono;
  const auto start = steady_clock::now();
  while (peer.round.load(std::memory_order_acquire) < round) {
    steady_clock::now() - start < 5ms ? std::this_thread::yield() : std::this_thread::sleep_for(200us);
  }
}

// Returns rank 0's piece. The others follow at steps of one mailbox.
char* exchange(const CollectiveArgs& a, int64_t offset, int64_t size, int64_t slot_bytes) {
  const auto header = [&](int rank) { return reinterpret_cast<Header*>(a.mailboxes + rank * a.mailbox_bytes); };
  Header& own = *header(a.rank);
  const int64_t round = own.round.load(std::memory_order_relaxed) + 1, slot = round % 2;
  char* pieces = a.mailboxes + kMailboxHeader + slot * slot_bytes;
  std::memcpy(pieces + a.rank * a.mailbox_bytes, a.data + offset, size);
  own.bytes[slot] = a.bytes;
  own.round.store(round, std::memory_order_release);
  for (int rank = 0; rank < a.ranks; ++rank) wait_for(*header(rank), round);
  for (int rank = 0; rank < a.ranks; ++rank) {
    STD_TORCH_CHECK(header(rank)->bytes[slot] == a.bytes, "the ranks are out of step: rank ", rank, " sent ",
                    header(rank)->bytes[slot], " bytes where rank ", a.rank, " sent ", a.bytes);
  }
  return pieces;
}

}  // namespace

void collective(const CollectiveArgs& a, const Kernels& kernels) {
  const int64_t slot_bytes = (a.mailbox_bytes - kMailboxHeader) / 2, element = a.dtype == DType::Float32 ? 4 : 2;
  for (int64_t offset = 0; offset < a.bytes; offset += slot_bytes) {
    const int64_t size = std::min(slot_bytes, a.bytes - offset);
    char* pieces = exchange(a, offset, size, slot_bytes);
    if (a.gathered) {
      for (int rank = 0; rank < a.ranks; ++rank) {
        std::memcpy(a.gathered + rank * a.bytes + offset, pieces + rank * a.mailbox_bytes, size);
      }
    } else {
      // Every rank adds in the same order, so all get the same bits.
      kernels.sum({a.dtype, a.data + offset, {pieces, a.mailbox_bytes / element}, a.ranks, int(size / element)});
    }
  }
}

}  // namespace pinion::cpu
