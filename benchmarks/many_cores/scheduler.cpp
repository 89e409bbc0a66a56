// Runs an op's tasks one after another, times each, and places them on ideal cores as the real
// threads would take them. csrc/common/team.h defines the interface.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

double saved_seconds = 0;
int phases = 0;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

extern "C" void schedule(int64_t count, int threads, void (*task)(int64_t, void*), void* context,
                         uint64_t* staged) {
  const Clock::time_point begin = Clock::now();
  std::vector<double> busy(threads);
  std::vector<uint64_t> staged_by_core(threads);
  for (int64_t index = 0; index < count; ++index) {
    const auto core = std::min_element(busy.begin(), busy.end()) - busy.begin();
    *staged = staged_by_core[core];
    const Clock::time_point start = Clock::now();
    task(index, context);
    busy[core] += seconds_since(start);
    staged_by_core[core] = *staged;
  }
  saved_seconds += seconds_since(begin) - *std::max_element(busy.begin(), busy.end());
  ++phases;
}

// Returns the simulated duration of replay(words, count): its real one, with each parallel loop
// counted as the time of its busiest core. Sets `loops` to the number of those.
extern "C" double simulate(const char* (*replay)(const int64_t*, int64_t), const int64_t* words,
                           int64_t count, int* loops) {
  saved_seconds = 0, phases = 0;
  const Clock::time_point start = Clock::now();
  const bool failed = replay(words, count) != nullptr;
  const double seconds = seconds_since(start) - saved_seconds;
  *loops = phases;
  return failed ? -1 : seconds;
}
