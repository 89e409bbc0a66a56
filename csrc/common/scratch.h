// Per-thread working memory that outlives a call, so that steady-state ops never allocate.
#pragma once

#include <cstddef>

namespace backend_plugin {

constexpr int kCacheLineBytes = 64;

enum class Scratch {
  kKernel,    // private to the kernel that runs on this thread
  kShared,    // lent by an op's calling thread to all of its workers
  kGathered,  // the same, for inputs that must outlive another use of kShared
};

// Returns uninitialised memory that is aligned to a cache line. It stays valid until this thread
// next asks for the same kind.
void* thread_scratch(Scratch kind, size_t bytes);

}  // namespace backend_plugin
