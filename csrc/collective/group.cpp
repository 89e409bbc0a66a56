#include "collective/group.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

#include "common/parallel.h"

namespace backend_plugin {
namespace {

using Clock = std::chrono::steady_clock;

// Two cache lines, because CPUs fetch lines in pairs.
constexpr int64_t kStatusBytes = 128;
constexpr int64_t kMostRanks = 1024;

// Ranks do equal work, so a peer is normally microseconds away, and waking from sleep would take
// longer than that. One that is later than this has probably lost its CPU, and may want ours.
constexpr std::chrono::microseconds kSpinTime{500};
// A sleeping rank wakes at this interval to see whether its peer still exists.
constexpr timespec kNap{0, 50'000'000};

long futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout) {
  return syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

std::ostream& operator<<(std::ostream& stream, const Purpose& purpose) {
  return stream << (purpose.kind == Purpose::kReduce ? "all_reduce" : "all_gather") << " of "
                << purpose.elements << " elements in " << purpose.dtype;
}

}  // namespace

struct alignas(kStatusBytes) Group::Status {
  std::atomic<uint32_t> round;     // the last one whose part this rank has written
  std::atomic<uint32_t> sleepers;  // ranks that sleep until `round` changes
  std::atomic<int32_t> cpu;        // where it ran then
  std::atomic<bool> gave_up;
  Purpose purposes[2];  // one for each buffer

  // The count wraps around. A peer is in the round before, in this one or in the next.
  bool has_reached(uint32_t wanted) const { return round.load() != wanted - 1; }
};

Group::Group(const Tensor& segment, const Tensor& member) {
  static_assert(sizeof(Status) == kStatusBytes && std::atomic<uint32_t>::is_always_lock_free);
  require_tensor("segment", segment, DType::kInt8, {kAnySize});
  require_tensor("member", member, DType::kInt64, {4});
  const int64_t* fields = member.as<int64_t>();
  require(0 <= fields[0] && fields[0] < fields[1] && fields[1] <= kMostRanks, "member names rank ",
          fields[0], " of ", fields[1], ", but ranks count from 0 and number at most ", kMostRanks);
  rank_ = static_cast<int>(fields[0]);
  ranks_ = static_cast<int>(fields[1]);
  file_ = static_cast<int>(fields[2]);
  timeout_milliseconds_ = fields[3];
  const int64_t header = (ranks_ * kStatusBytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  share_bytes_ = (segment.sizes[0] - header) / (2 * ranks_ * kBlockBytes) * kBlockBytes;
  require(share_bytes_ > 0, "segment needs at least ", header + 2 * ranks_ * kBlockBytes,
          " bytes for ", ranks_, " ranks, not ", segment.sizes[0]);
  require(reinterpret_cast<uintptr_t>(segment.data) % kStatusBytes == 0,
          "segment must be aligned to ", kStatusBytes, " bytes");
  statuses_ = segment.as<Status>();
  buffers_ = segment.as<char>() + header;
  require(!statuses_[rank_].gave_up, "an earlier exchange between the ranks has failed");
}

template <typename... Parts>
void Group::give_up(const Parts&... parts) const {
  statuses_[rank_].gave_up = true;
  fail(parts...);
}

char* Group::next_buffer() const {
  return buffers_ + (statuses_[rank_].round + 1) % 2 * ranks_ * share_bytes_;
}

void Group::meet(const Purpose& purpose) const {
  Status& own = statuses_[rank_];
  const uint32_t round = own.round + 1;
  own.purposes[round % 2] = purpose;
  own.cpu.store(sched_getcpu(), std::memory_order_relaxed);
  // These two accesses, and their opposites in `await`, are sequentially consistent. So either this
  // rank sees the sleeper, or the sleeper sees the new round.
  own.round = round;
  if (own.sleepers != 0) futex(own.round, FUTEX_WAKE, INT_MAX, nullptr);

  for (int peer = 0; peer < ranks_; ++peer) {
    await(peer, round);
    const Purpose& theirs = statuses_[peer].purposes[round % 2];
    if (theirs.kind != purpose.kind || theirs.dtype != purpose.dtype ||
        theirs.elements != purpose.elements) {
      std::ostringstream both;
      both << purpose << ", but rank " << peer << " calls " << theirs;
      give_up("the ranks are out of step: rank ", rank_, " calls ", both.str());
    }
  }
}

void Group::await(int peer, uint32_t round) const {
  Status& status = statuses_[peer];
  if (status.has_reached(round) || spin_until_arrival(peer, round)) return;
  const Clock::time_point start = Clock::now();
  while (true) {
    ++status.sleepers;
    futex(status.round, FUTEX_WAIT, round - 1, &kNap);
    --status.sleepers;
    if (status.has_reached(round)) return;
    const bool failed = status.gave_up, exited = !is_alive(peer);
    // The peer may have finished this round and left since the check above.
    if (status.has_reached(round)) return;
    if (failed || exited) {
      give_up("rank ", peer, failed ? " has failed" : " has exited", " while rank ", rank_,
              " was waiting for it");
    }
    const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start);
    if (waited.count() >= timeout_milliseconds_) {
      give_up("rank ", peer, " has kept rank ", rank_, " waiting for more than ",
              timeout_milliseconds_, " ms");
    }
  }
}

bool Group::spin_until_arrival(int peer, uint32_t round) const {
  if (shares_cpu_with_latecomer(round)) return false;
  const Clock::time_point end = Clock::now() + kSpinTime;
  do {
    for (int spins = 0; spins < 64; ++spins) {
      if (statuses_[peer].has_reached(round)) return true;
      relax();
    }
  } while (Clock::now() < end);
  return false;
}

// Where ranks outnumber CPUs, spinning would only delay the rank that it waits for.
bool Group::shares_cpu_with_latecomer(uint32_t round) const {
  const int cpu = statuses_[rank_].cpu.load(std::memory_order_relaxed);
  for (int peer = 0; peer < ranks_; ++peer) {
    const Status& status = statuses_[peer];
    if (status.cpu.load(std::memory_order_relaxed) == cpu && !status.has_reached(round))
      return true;
  }
  return false;
}

// The kernel drops a lock when its process ends in any way. A process id would outlive it as a
// zombie, and could then be reused.
bool Group::is_alive(int peer) const {
  struct flock probe = {};
  probe.l_type = F_WRLCK;
  probe.l_whence = SEEK_SET;
  probe.l_start = peer;
  probe.l_len = 1;
  if (fcntl(file_, F_GETLK, &probe) != 0) give_up("member does not name an open file");
  return probe.l_type != F_UNLCK;
}

}  // namespace backend_plugin
