"""A machine of two cards. A test sets `card` or `memory` to see what the plugin makes of it."""

from types import SimpleNamespace

from habana_frameworks import calls

card = SimpleNamespace(name="GAUDI2")
memory = SimpleNamespace(total=8 * 2**30, in_use=2**30, peak_of_a_pass=64 * 2**20)


def _take_card():
    calls["take_card"] += 1


def is_available():
    return True


def device_count():
    return 2


def get_device_name(device=None):
    _take_card()
    return card.name


def synchronize():
    _take_card()
    calls["synchronize"] += 1


def mem_get_info(device=None):
    _take_card()
    return memory.total - memory.in_use, memory.total


def memory_stats(device=None):
    _take_card()
    peak = memory.in_use + memory.peak_of_a_pass
    return {"Limit": memory.total, "InUse": memory.in_use, "MaxInUse": peak}


def reset_accumulated_memory_stats(device=None):
    calls["reset_accumulated"] += 1


def reset_peak_memory_stats(device=None):
    calls["reset_peak"] += 1


def max_memory_allocated(device=None):
    assert calls["reset_peak"], "the peak would include the loading of weights"
    return memory.in_use + memory.peak_of_a_pass


class Event:
    def __init__(self, enable_timing=False):
        _take_card()
        self.steps_covered, self.waited = None, False

    def record(self, stream=None):
        self.steps_covered = calls["mark_step"]

    def synchronize(self):
        assert self.steps_covered is not None, "the event was never recorded"
        self.waited = True
