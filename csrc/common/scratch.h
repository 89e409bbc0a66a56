// Per-thread working memory that outlives a call, so that steady-state ops never allocate.
#pragma once

#include <cstddef>
#include <cstdint>

namespace backend_plugin {

constexpr int kCacheLineBytes = 64;

enum class Scratch {
  kKernel,    // private to the kernel that runs on this thread
  kStaged,    // a GEMM's copy of its rows, which the thread's next task may use again
  kShared,    // lent by an op's calling thread to all of its workers
  kGathered,  // the same, for inputs that must outlive another use of kShared
};

// Returns uninitialised memory that is aligned to a cache line. It stays valid until this thread
// next asks for the same kind. A request for as many bytes as the last one keeps the contents.
void* thread_scratch(Scratch kind, size_t bytes);

// Says whose rows this thread's Scratch::kStaged holds. Setting it to 0 makes the thread's next
// GEMM task stage its rows again, as it would on a core of its own.
uint64_t& staged_number();

}  // namespace backend_plugin
