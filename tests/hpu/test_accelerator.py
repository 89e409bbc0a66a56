"""`torch.accelerator`, whose own memory functions fail beside Intel's allocator."""

from unittest import mock

import pytest
import torch

from backend_plugin import activate
from backend_plugin.compat.patching import PatchRegistry
from backend_plugin.compat.versions import INSTALLED


@pytest.fixture(autouse=True)
def patched():
    activate()


def test_torch_itself_cannot_empty_the_cache():
    with pytest.raises(RuntimeError, match="not a DeviceAllocator"):
        torch.accelerator.empty_cache.__wrapped__()


def test_every_call_is_answered_by_the_bridge(calls):
    from habana_frameworks.torch.hpu import memory

    accelerator = torch.accelerator
    accelerator.empty_cache()
    accelerator.reset_peak_memory_stats(0)
    accelerator.reset_accumulated_memory_stats()
    accelerator.synchronize()
    assert calls["reset_peak"] == calls["reset_accumulated"] == calls["synchronize"] == 1
    assert accelerator.get_memory_info() == (memory.total - memory.in_use, memory.total)
    assert accelerator.memory_allocated(0) == memory.in_use
    assert accelerator.max_memory_allocated() == memory.in_use + memory.peak_of_a_pass
    assert accelerator.memory_reserved() == accelerator.max_memory_reserved() == memory.total


def test_vllm_shuts_down_on_a_torch_that_cannot_empty_the_host_cache(monkeypatch, device):
    from vllm.distributed import parallel_state

    monkeypatch.delattr(torch.accelerator, "empty_host_cache", raising=False)
    monkeypatch.setattr(torch.accelerator, "empty_cache", mock.Mock())
    monkeypatch.setattr(parallel_state, "gc", mock.Mock())  # a full collection takes seconds
    registry = PatchRegistry(INSTALLED)
    registry.apply(patch for patch in device.patches if "older_torch" in patch.name)
    try:
        parallel_state.cleanup_dist_env_and_memory()
        torch.accelerator.empty_cache.assert_called()
        torch.accelerator.empty_cache.side_effect = AttributeError("another fault")
        with pytest.raises(AttributeError, match="another fault"):
            parallel_state.cleanup_dist_env_and_memory()
    finally:
        registry.revert()
