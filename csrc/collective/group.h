// One rank's view of the memory that it shares with the other ranks of its group.
//
// The segment starts as zeros. It holds a status for each rank, and then two buffers of equal size.
// Ranks work in rounds: each writes its part of the round's buffer, waits until all have done so,
// and reads. Rounds use the two buffers in turn. A rank can be at most one round ahead of another,
// so nobody overwrites a buffer that is still being read, and a round needs only one barrier.
#pragma once

#include <cstdint>

#include "common/tensor.h"

namespace backend_plugin {

// Ranks write whole blocks, so that two of them seldom write to one page or cache line.
constexpr int64_t kBlockBytes = 8192;

// What a rank is doing in a round. All ranks must agree, or they would misread each other's bytes.
struct Purpose {
  enum Kind : int32_t { kReduce, kGather } kind;
  DType dtype;
  int64_t elements;
};

class Group {
 public:
  // `member` is int64 [rank, ranks, file descriptor of the segment, timeout in milliseconds]. For
  // as long as it takes part, a rank holds a POSIX lock on the byte of that file at its own number.
  Group(const Tensor& segment, const Tensor& member);

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }
  // How many bytes each rank may write in a round. It is a multiple of kBlockBytes.
  int64_t share_bytes() const { return share_bytes_; }

  // The buffer to fill before the next call of `meet`, and to read after it.
  char* next_buffer() const;

  // Returns once every rank has filled its part. Throws if one has gone, is doing something else or
  // takes too long. The ranks are then out of step for good, so every later round throws too.
  void meet(const Purpose& purpose) const;

 private:
  struct Status;

  void await(int peer, uint32_t round) const;
  bool spin_until_arrival(int peer, uint32_t round) const;
  bool shares_cpu_with_latecomer(uint32_t round) const;
  bool is_alive(int peer) const;
  template <typename... Parts>
  [[noreturn]] void give_up(const Parts&... parts) const;

  int rank_, ranks_, file_;
  int64_t timeout_milliseconds_, share_bytes_;
  Status* statuses_;
  char* buffers_;
};

}  // namespace backend_plugin
