// A thread team, in OpenMP's sense: the pool's threads stay in one parallel region for a whole run
// of short ops, such as a replayed forward pass.
#pragma once

#include <cstdint>

namespace backend_plugin {

using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);

// Calls lead(context), which must not throw, on one thread. The other threads wait for the work
// that it passes to share_out. This spares each op the pool's barrier, which would wait even for a
// thread that the operating system has descheduled and that has taken no work.
void lead_team(void (*lead)(void*), void* context);

// Does what run_on_threads does, but on this thread's team if it leads one.
void share_out(int64_t count, int64_t grain, RangeFunction function, void* context);

}  // namespace backend_plugin
