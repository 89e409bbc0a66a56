#include "common/team.h"

#include <thread>

#include "common/parallel.h"
#include "common/scratch.h"

namespace backend_plugin {
namespace {

// A waiting thread spins, because the next op follows within microseconds. After this many pauses,
// which take some tens of microseconds, it yields in case another thread needs its core.
constexpr int kSpinsBeforeYielding = 2000;

template <typename Condition>
void wait_until(const Condition& condition) {
  for (int spins = 0; !condition(); ++spins) {
    if (spins >= kSpinsBeforeYielding) {
      spins = 0;
      std::this_thread::yield();
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
}

class Team {
 public:
  explicit Team(int threads) : threads_(threads) {}

  void share(int64_t count, int64_t grain, RangeFunction function, void* context) {
    const int pieces = static_cast<int>(std::min<int64_t>(threads_, ceil_div(count, grain)));
    job_ = {count, pieces, function, context};
    unfinished_.store(pieces, std::memory_order_relaxed);
    unclaimed_.store(pieces - 1, std::memory_order_release);
    run_piece(0);
    while (claim_and_run()) continue;
    wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
  }

  void follow() {
    while (!dismissed_.load(std::memory_order_relaxed)) {
      wait_until([&] { return claim_and_run() || dismissed_.load(std::memory_order_relaxed); });
    }
  }

  void dismiss() { dismissed_.store(true, std::memory_order_relaxed); }

 private:
  struct Job {
    int64_t count;
    int pieces;
    RangeFunction function;
    void* context;
  };

  // A thread reads the job only after it has claimed a piece, and the leader cannot replace the job
  // until that piece is finished. So the job needs no lock.
  bool claim_and_run() {
    if (unclaimed_.load(std::memory_order_relaxed) <= 0) return false;
    const int piece = unclaimed_.fetch_sub(1, std::memory_order_acquire);
    if (piece > 0) run_piece(piece);
    return piece > 0;
  }

  void run_piece(int piece) {
    job_.function(job_.count * piece / job_.pieces, job_.count * (piece + 1) / job_.pieces,
                  job_.context);
    unfinished_.fetch_sub(1, std::memory_order_release);
  }

  const int threads_;
  alignas(kCacheLineBytes) std::atomic<int> unclaimed_{0};
  std::atomic<bool> dismissed_{false};
  Job job_{};
  alignas(kCacheLineBytes) std::atomic<int> unfinished_{0};
};

thread_local Team* led_team = nullptr;

}  // namespace

void lead_team(void (*lead)(void*), void* context) {
  const int threads = thread_count();
  struct Shared {
    Team team;
    void (*lead)(void*);
    void* context;
  } shared{Team(threads), lead, context};
  const RangeFunction take_part = [](int64_t begin, int64_t, void* data) {
    Shared& shared = *static_cast<Shared*>(data);
    if (begin > 0) return shared.team.follow();
    led_team = &shared.team;
    shared.lead(shared.context);
    led_team = nullptr;
    shared.team.dismiss();
  };
  run_on_threads(threads, 1, take_part, &shared);
}

void share_out(int64_t count, int64_t grain, RangeFunction function, void* context) {
  if (led_team == nullptr) return run_on_threads(count, grain, function, context);
  led_team->share(count, grain, function, context);
}

}  // namespace backend_plugin
