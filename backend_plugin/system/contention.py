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
from backend_plugin.system.threads import ThreadPlan

# The kernel counts in ticks of 10 ms, so a shorter window would mostly measure rounding.
WINDOW_SECONDS = 0.2
# After a pause this long, what we measured before it says nothing about now.
_MEMORY_SECONDS = 5.0
# Others fill the CPUs that we leave, even those that would give way to us, as a pod with a smaller
# cpu.weight does. Only trying tells, so this often we use every thread for one window.
_SECONDS_BETWEEN_TRIES = 10.0
# A thread that keeps this share of its CPU still helps, as it does beside the API server.
_USEFUL_SHARE = 0.6
# A thread with this much of each op to do spans several time slices, and helps on any CPU.
_LONG_WORK_SECONDS = 0.01


@dataclass(frozen=True)
class Reading:
    """Three clocks, in seconds."""

    now: float
    everyone: float  # computed on our CPUs by all processes
    own: float  # computed by this one


def read_clocks(machine: Machine, plan: ThreadPlan) -> Reading:
    return Reading(time.monotonic(), machine.busy_seconds(plan.cpus), time.process_time())


class Contention:
    """Call `threads_for_step` before each step, and `end_step` after it."""

    def __init__(self, plan: ThreadPlan, read: Callable[[], Reading]) -> None:
        self._plan, self._read = plan, read
        self._window = read()
        self._step_end = self._last_try = self._window.now
        self._paused = 0.0
        # In CPUs: what others took in the last window, and what we assume that they take.
        self._last_taken = self._taken = 0.0

    def threads_for_step(self, now: float, op_seconds: float) -> int:
        """`op_seconds` is how long one thread would take for a typical op of the step."""
        pause = now - self._step_end
        self._paused += pause
        if now - self._window.now >= WINDOW_SECONDS:
            self._close_window(forget=pause > _MEMORY_SECONDS)
        free = int(len(self._plan.cpus) - self._taken + 1 - _USEFUL_SHARE)
        return max(1, min(self._plan.threads, max(free, int(op_seconds / _LONG_WORK_SECONDS))))

    def end_step(self, now: float) -> None:
        self._step_end = now

    def _close_window(self, forget: bool) -> None:
        start, end = self._window, self._read()
        seconds = end.now - start.now
        taken = max(0.0, (end.everyone - start.everyone) - (end.own - start.own)) / seconds
        if forget:
            self._last_taken = self._taken = 0.0
        elif self._paused > seconds / 2:
            # Whoever ran may have been taking turns with us, as a client does.
            self._taken = min(self._taken, taken)
        else:
            # One busy window may be a burst. One quiet window is enough to take the CPUs back.
            self._last_taken, self._taken = taken, min(self._last_taken, taken)
        if not self._taken or end.now - self._last_try >= _SECONDS_BETWEEN_TRIES:
            self._taken, self._last_try = 0.0, end.now
        self._window, self._paused = end, 0.0
