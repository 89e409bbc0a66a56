#include "common/team.h"

#include <thread>
#include <vector>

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
    relax();
  }
}

struct Queue {
  int64_t count;
  TaskFunction task;
  void* context;
  alignas(kCacheLineBytes) std::atomic<int64_t> next;

  // Reading before adding keeps the counter's cache line shared once the tasks have run out.
  void work_from(int64_t index) {
    do {
      task(index, context);
    } while (next.load(std::memory_order_relaxed) < count &&
             (index = next.fetch_add(1, std::memory_order_relaxed)) < count);
  }
};

// Each member writes only to a cache line of its own. If all of them updated one counter, they
// would take turns at it, and on a hundred cores that would take longer than most ops.
class Team {
 public:
  explicit Team(int threads) : seats_(threads) {}

  int size() const { return static_cast<int>(seats_.size()); }

  void share(Queue& queue, int members) {
    queue_ = &queue;
    call_.store(++job_ << kMemberBits | members, std::memory_order_release);
    queue.work_from(0);
    // The leader stands in for a member that has not turned up. It may have been descheduled.
    for (int member = 1; member < members; ++member) try_to_work(member, job_);
    for (int member = 1; member < members; ++member) {
      wait_until([&] { return seats_[member].finished.load(std::memory_order_acquire) == job_; });
    }
  }

  void follow(int member) {
    for (uint64_t seen = 0;;) {
      uint64_t call;
      wait_until([&] { return (call = call_.load(std::memory_order_acquire)) != seen; });
      if (call == kDismissed) return;
      seen = call;
      if (member < static_cast<int>(call % (1 << kMemberBits))) {
        try_to_work(member, call >> kMemberBits);
      }
    }
  }

  void dismiss() { call_.store(kDismissed, std::memory_order_relaxed); }

 private:
  static constexpr int kMemberBits = 20;
  static constexpr uint64_t kDismissed = UINT64_MAX;

  // The numbers of the latest jobs. There are two cache lines, because CPUs fetch them in pairs.
  struct alignas(2 * kCacheLineBytes) Seat {
    std::atomic<uint64_t> claimed{0};
    std::atomic<uint64_t> finished{0};
  };

  // A thread reads the queue only after it has claimed a seat, and the leader cannot go on to the
  // next job until that seat has finished. So the queue needs no lock.
  void try_to_work(int member, uint64_t job) {
    Seat& seat = seats_[member];
    uint64_t last = seat.claimed.load(std::memory_order_relaxed);
    if (last >= job || !seat.claimed.compare_exchange_strong(last, job)) return;
    queue_->work_from(member);
    seat.finished.store(job, std::memory_order_release);
  }

  std::vector<Seat> seats_;
  alignas(kCacheLineBytes) std::atomic<uint64_t> call_{0};  // the job's number, and its members
  Queue* queue_ = nullptr;
  uint64_t job_ = 0;
};

thread_local Team* led_team = nullptr;
thread_local Scheduler scheduler = nullptr;

}  // namespace

void lead_team(void (*lead)(void*), void* context) {
  if (scheduler != nullptr) return lead(context);
  struct Shared {
    Team team;
    void (*lead)(void*);
    void* context;
  } shared{Team(thread_count()), lead, context};
  const RangeFunction take_part = [](int64_t begin, int64_t, void* data) {
    Shared& shared = *static_cast<Shared*>(data);
    if (begin > 0) return shared.team.follow(static_cast<int>(begin));
    led_team = &shared.team;
    shared.lead(shared.context);
    led_team = nullptr;
    shared.team.dismiss();
  };
  run_on_threads(shared.team.size(), 1, take_part, &shared);
}

void share_tasks(int64_t count, int threads, TaskFunction task, void* context) {
  const int members =
      static_cast<int>(std::min<int64_t>({count, threads, led_team ? led_team->size() : threads}));
  if (scheduler != nullptr) return scheduler(count, members, task, context, &staged_number());
  Queue queue{count, task, context, {members}};
  if (led_team != nullptr) return led_team->share(queue, members);
  const RangeFunction work = [](int64_t begin, int64_t end, void* data) {
    for (int64_t member = begin; member < end; ++member)
      static_cast<Queue*>(data)->work_from(member);
  };
  run_on_threads(members, 1, work, &queue);
}

}  // namespace backend_plugin

void backend_plugin_use_scheduler(backend_plugin::Scheduler scheduler) {
  backend_plugin::scheduler = scheduler;
}
