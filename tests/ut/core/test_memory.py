import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.core.memory import CacheDemand, Memory, cache_budget

MEMORY = Memory(total=1000, free=700, own=200)


@pytest.mark.parametrize(
    ("demand", "utilization", "shared", "budget"),
    [
        (CacheDemand(10, 5000, 100), None, True, 300),
        (CacheDemand(10, 5000, 100), None, False, 540),
        (CacheDemand(10, 40, 100), None, True, 40),
        (CacheDemand(450, 5000, 100), None, True, 450),
        (CacheDemand(10, 5000, 100), 0.8, True, 500),
        (CacheDemand(10, 40, 100), 1.0, True, 40),
    ],
)
def test_budget(demand, utilization, shared, budget):
    assert cache_budget(MEMORY, demand, utilization=utilization, shared=shared) == budget


def test_a_utilization_that_others_leave_no_room_for_is_refused():
    with pytest.raises(PluginError, match=r"--gpu-memory-utilization 1\.0 asks for"):
        cache_budget(MEMORY, CacheDemand(10, 5000, 100), utilization=1.0, shared=True)


@given(sizes=st.tuples(*[st.integers(1, 2000)] * 3), shared=st.booleans())
def test_the_default_always_fits(sizes, shared):
    demand = CacheDemand(sizes[0], sizes[0] * sizes[1], sizes[2])
    budget = cache_budget(MEMORY, demand, utilization=None, shared=shared)
    assert budget <= 0 or budget + demand.activations <= MEMORY.free
    assert budget <= demand.all_requests


def test_a_refusal_crosses_processes_whole():
    error = UnsupportedError("LoRA", "Leave it out.")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
