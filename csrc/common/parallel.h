// Parallel loops. They run on the binding's thread pool, which is torch's, so that two pools never
// compete for the cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

#include "common/team.h"

namespace backend_plugin {

using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);

// The binding defines these two. `function` must not throw.
int thread_count();
void run_on_threads(int64_t count, int64_t grain, RangeFunction function, void* context);

inline int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }

// Tells the CPU that this thread is spinning.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// An elementwise op gets through this many elements in a few microseconds, so waking a thread for
// fewer would cost more than it saves.
constexpr int64_t kElementsPerThread = 16384;

// A parallel loop for tasks of uneven cost. Each of up to `threads` threads takes the next index
// whenever it is free.
template <typename Body>
void parallel_queue(int64_t count, int threads, const Body& body) {
  if (count <= 1 || threads <= 1) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
  struct Shared {
    const Body& body;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } shared{body};
  const TaskFunction run_task = [](int64_t index, void* context) {
    Shared& shared = *static_cast<Shared*>(context);
    try {
      shared.body(index);
    } catch (...) {
      if (!shared.failed.exchange(true)) shared.error = std::current_exception();
    }
  };
  share_tasks(count, threads, run_task, &shared);
  if (shared.error) std::rethrow_exception(shared.error);
}

// Calls body(index) for each index below `count`. Each thread takes one range of about equal size.
// With much work there are more ranges than threads, so that one slow core does not set the pace.
template <typename Body>
void parallel_for(int64_t count, int64_t elements_per_index, const Body& body) {
  constexpr int64_t kGrainsPerRange = 4, kMostRangesPerThread = 8;
  const int64_t grain =
      std::max<int64_t>(1, kElementsPerThread / std::max<int64_t>(1, elements_per_index));
  const int64_t grains = ceil_div(count, grain);
  const int threads = grains > 1 ? thread_count() : 1;
  const int64_t rounds =
      std::clamp<int64_t>(grains / (threads * kGrainsPerRange), 1, kMostRangesPerThread);
  const int64_t ranges = std::min(grains, threads * rounds);
  parallel_queue(ranges, threads, [&](int64_t range) {
    const int64_t end = count * (range + 1) / ranges;
    for (int64_t index = count * range / ranges; index < end; ++index) body(index);
  });
}

}  // namespace backend_plugin
