// A thread team, in OpenMP's sense: the pool's threads stay in one parallel region for a whole run
// of short ops, such as a replayed forward pass.
#pragma once

#include <cstdint>

namespace backend_plugin {

// It must not throw.
using TaskFunction = void (*)(int64_t index, void* context);

// Calls lead(context), which must not throw, on one thread. The other threads wait for the work
// that it passes to share_tasks. This spares each op the pool's barrier, which would wait even for
// a thread that the operating system has descheduled and that has taken no work.
void lead_team(void (*lead)(void*), void* context);

// Runs the tasks on up to `threads` threads: those of this thread's team if it leads one, and
// otherwise the pool's. Each thread begins with the task of its own number, and then takes the next
// one whenever it is free.
void share_tasks(int64_t count, int threads, TaskFunction task, void* context);

// Takes the place of share_tasks, for a benchmark that simulates more cores than the machine has.
// `staged` is this thread's staged_number(), of which each simulated core needs its own.
using Scheduler = void (*)(int64_t count, int threads, TaskFunction, void* context,
                           uint64_t* staged);

}  // namespace backend_plugin

// It applies to the calling thread, until that passes null. The benchmark calls it through ctypes.
extern "C" [[gnu::visibility("default")]] void backend_plugin_use_scheduler(
    backend_plugin::Scheduler scheduler);
