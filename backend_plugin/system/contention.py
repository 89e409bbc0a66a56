"""Uses fewer threads while other processes keep our CPUs busy.

Each op waits for all of its threads. If one has lost its CPU to another process, the others wait
out that process's time slice, which is longer than many whole ops. Threads that sleep at once would
soften this, but would slow every op on an idle machine. So the threads spin, and we leave out those
that would not get a CPU. No answer depends on the thread count.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from backend_plugin.system.machine import Machine
from backend_plugin.system.threads import ThreadBudget

# The kernel counts in ticks of 10 ms, so a shorter window would mostly measure rounding.
WINDOW_SECONDS = 0.2
# After a pause this long, what we measured before it says nothing about now.
_MEMORY_SECONDS = 5.0
# Other processes fill the CPUs that we leave free, even if they would yield them to us, as a pod
# with a smaller cpu.weight would. To find that out, we try all threads again at this interval.
_SECONDS_BETWEEN_TRIES = 10.0
# A thread that gets at least this share of its CPU is still worth running. That is the usual case
# for a thread that shares its CPU with the API server.
_USEFUL_SHARE = 0.6
# If a thread's part of each op takes this long, it spans several time slices. Losing one then
# matters little, and the thread is worth running even on a busy CPU.
_LONG_WORK_SECONDS = 0.01


@dataclass(frozen=True)
class Reading:
    """Three clocks, in seconds."""

    now: float
    everyone: float  # computed on our CPUs by all processes
    own: float  # computed by this one


def read_clocks(machine: Machine, budget: ThreadBudget) -> Reading:
    return Reading(time.monotonic(), machine.busy_seconds(budget.cpus), time.process_time())


class Contention:
    """Call `threads_for_step` before each step, and `end_step` after it."""

    def __init__(self, budget: ThreadBudget, read: Callable[[], Reading]) -> None:
        self._budget, self._read = budget, read
        self._window = read()
        self._step_end = self._last_try = self._window.now
        self._paused = 0.0
        # How many CPUs other processes used in the last window, and how many we assume they use.
        self._last_taken = self._taken = 0.0

    def threads_for_step(self, now: float, op_seconds: float) -> int:
        """`op_seconds` is how long one thread would take for a typical op of the step."""
        pause = now - self._step_end
        self._paused += pause
        if now - self._window.now >= WINDOW_SECONDS:
            self._close_window(forget=pause > _MEMORY_SECONDS)
        free = int(len(self._budget.cpus) - self._taken + 1 - _USEFUL_SHARE)
        return max(1, min(self._budget.threads, max(free, int(op_seconds / _LONG_WORK_SECONDS))))

    def end_step(self, now: float) -> None:
        self._step_end = now

    def _close_window(self, forget: bool) -> None:
        start, end = self._window, self._read()
        seconds = end.now - start.now
        taken = max(0.0, (end.everyone - start.everyone) - (end.own - start.own)) / seconds
        if forget:
            self._last_taken = self._taken = 0.0
        elif self._paused > seconds / 2:
            # We were idle for most of the window. What ran may be a client that only runs while we
            # wait, so such a window can lower the estimate but not raise it.
            self._taken = min(self._taken, taken)
        else:
            # One busy window may be a burst. One quiet window is enough to take the CPUs back.
            self._last_taken, self._taken = taken, min(self._last_taken, taken)
        if not self._taken or end.now - self._last_try >= _SECONDS_BETWEEN_TRIES:
            self._taken, self._last_try = 0.0, end.now
        self._window, self._paused = end, 0.0
