"""Makes `torch.accelerator` fail where it does on a Gaudi.

The bridge's allocator derives from c10::Allocator, and not from the c10::DeviceAllocator that
torch's memory functions require. Its device guard cannot synchronize a device either. Registering
C++ classes of that kind gives the errors below, but only in a torch without CUDA, which vLLM does
not install. So the errors are raised here, from torch's own entry points into C++.
"""

import torch

_NO_ALLOCATOR = "Allocator for hpu is not a DeviceAllocator."
_ERRORS = {
    "emptyCache": _NO_ALLOCATOR,
    "getDeviceStats": _NO_ALLOCATOR,
    "getMemoryInfo": _NO_ALLOCATOR,
    "isAllocatorInitialized": _NO_ALLOCATOR,
    "resetAccumulatedStats": _NO_ALLOCATOR,
    "resetPeakStats": _NO_ALLOCATOR,
    "synchronizeDevice": "Backend doesn't support synchronizing all streams on device.",
}


def _failing(message):
    def fail(*arguments):
        raise RuntimeError(message)

    return fail


def install():
    for name, message in _ERRORS.items():
        assert hasattr(torch._C, f"_accelerator_{name}"), name
        setattr(torch._C, f"_accelerator_{name}", _failing(message))
