// Keeps the pool's threads together through a run of short ops.
#pragma once

#include <cstdint>

namespace backend_plugin {

using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);

// Calls lead(context), which does not throw, on one thread. Meanwhile the others wait for what it
// shares out. That spares each op the pool's barriers, which also wait for a thread that has lost
// its core and has done nothing.
void lead_crew(void (*lead)(void*), void* context);

// As run_on_threads, on this thread's crew if it leads one.
void share_out(int64_t count, int64_t grain, RangeFunction function, void* context);

}  // namespace backend_plugin
