// Parallel loops. They run on the binding's thread pool, which is torch's, so that two pools never
// compete for the cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

#include "common/team.h"

namespace backend_plugin {

// The binding defines these two. `function` must not throw.
int thread_count();
void run_on_threads(int64_t count, int64_t grain, RangeFunction function, void* context);

inline int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }

// An elementwise op gets through this many elements in a few microseconds, so waking a thread for
// fewer would cost more than it saves.
constexpr int64_t kElementsPerThread = 16384;

// Calls body(index) for each index below `count`. Each thread takes one range of about equal size.
template <typename Body>
void parallel_for(int64_t count, int64_t elements_per_index, const Body& body) {
  const int64_t grain =
      std::max<int64_t>(1, kElementsPerThread / std::max<int64_t>(1, elements_per_index));
  if (count <= grain) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
  struct Shared {
    const Body& body;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } shared{body};
  const RangeFunction run_range = [](int64_t begin, int64_t end, void* context) {
    Shared& shared = *static_cast<Shared*>(context);
    try {
      for (int64_t index = begin; index < end; ++index) shared.body(index);
    } catch (...) {
      if (!shared.failed.exchange(true)) shared.error = std::current_exception();
    }
  };
  share_out(count, grain, run_range, &shared);
  if (shared.error) std::rethrow_exception(shared.error);
}

// A parallel loop for tasks of uneven cost. Each of up to `threads` threads takes the next index
// whenever it is free.
template <typename Body>
void parallel_queue(int64_t count, int threads, const Body& body) {
  std::atomic<int64_t> next{0};
  parallel_for(std::min<int64_t>(count, threads), kElementsPerThread, [&](int64_t) {
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
      body(index);
    }
  });
}

}  // namespace backend_plugin
