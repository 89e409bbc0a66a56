// Work sharing. The binding supplies the thread pool, so that two pools never compete.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

#include "common/crew.h"

namespace backend_plugin {

// Defined by the binding. `function` does not throw.
int thread_count();
void run_on_threads(int64_t count, int64_t grain, RangeFunction function, void* context);

inline int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }

// Below this many elements, waking another thread costs more than it saves.
constexpr int64_t kElementsPerThread = 16384;

// Calls body(index) for each index below `count`, giving each thread one even range.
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

// For tasks of uneven cost: up to `threads` threads each take the next index when they are free.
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
