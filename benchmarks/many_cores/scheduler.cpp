// Runs an op's tasks one after another, times each, and places them on ideal cores as the real
// threads would take them. csrc/common/team.h defines the interface.
//
// A loop lasts as long as its slowest core, so one interrupt in any task would set its time. Each
// task, and each op's serial part, therefore counts with its best time in the rounds so far.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

// The op's words, the loop within the op, the task, and whether the task had to stage its rows.
using Part = std::tuple<const int64_t*, int, int64_t, bool>;
constexpr int kSerial = -1;

std::map<Part, double> best_seconds;
const int64_t* op = nullptr;
double real_seconds = 0, simulated_seconds = 0;  // in the op's loops
int loops_so_far = 0;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double best_of(const Part& part, double seconds) {
  double& best = best_seconds.try_emplace(part, seconds).first->second;
  return best = std::min(best, seconds);
}

void run_loop(int64_t count, int threads, void (*task)(int64_t, void*), void* context,
              uint64_t* staged) {
  std::vector<double> busy(threads);
  std::vector<uint64_t> staged_by_core(threads);
  for (int64_t index = 0; index < count; ++index) {
    const auto core = std::min_element(busy.begin(), busy.end()) - busy.begin();
    *staged = staged_by_core[core];
    const Clock::time_point start = Clock::now();
    task(index, context);
    const double seconds = seconds_since(start);
    busy[core] += best_of({op, loops_so_far, index, *staged != staged_by_core[core]}, seconds);
    staged_by_core[core] = *staged;
  }
  simulated_seconds += *std::max_element(busy.begin(), busy.end());
}

}  // namespace

extern "C" void schedule(int64_t count, int threads, void (*task)(int64_t, void*), void* context,
                         uint64_t* staged) {
  const Clock::time_point start = Clock::now();
  run_loop(count, threads, task, context, staged);
  real_seconds += seconds_since(start);
  ++loops_so_far;
}

extern "C" void forget_rounds() { best_seconds.clear(); }

// Returns the simulated duration of replay(words, count), and sets `loops` to its parallel loops.
extern "C" double simulate(const char* (*replay)(const int64_t*, int64_t), const int64_t* words,
                           int64_t count, int* loops) {
  op = words, real_seconds = simulated_seconds = 0, loops_so_far = 0;
  const Clock::time_point start = Clock::now();
  const bool failed = replay(words, count) != nullptr;
  const double serial = seconds_since(start) - real_seconds;
  *loops = loops_so_far;
  return failed ? -1 : best_of({op, kSerial, 0, false}, serial) + simulated_seconds;
}
