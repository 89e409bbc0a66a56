"""Runs the npu device, or the reference in its place, in this process and on CPU tensors."""

from contextlib import contextmanager
from unittest import mock

import torch
from vllm import platforms
from vllm.plugins import load_general_plugins

from backend_plugin.compat.patching import REGISTRY
from backend_plugin.devices.reference.device import ReferenceDevice
from backend_plugin.host.platform import PluginPlatform
from backend_plugin.host.startup.activation import declarations_for
from tests.npu.stand_in import pretend_chip

# The two sides of the gate, at the strictest reading of the documentation.
OLD_CANN = {"cann": "8.2.RC1", "absent": ("npu_scatter_pa_kv_cache",)}
NEW_CANN = {"cann": "8.3.RC1"}
# As other users of the ops report them.
LENIENT_CANN = {"cann": "9.0.0", "fused_head_sizes": (64, 128, 192), "any_decay": True}

PLATFORM = type(platforms.current_platform)
# All that differs from serving on a chip, besides `pretend_chip`.
_ON_CPU = {
    "device_name": "cpu",
    "device_type": "cpu",
    "dispatch_key": "CPU",
    "dist_backend": "gloo",
}
AS_SHIPPED = {name: getattr(PLATFORM, name) for name in _ON_CPU}


def activate():
    assert PLATFORM.__name__ == "NpuPlatform"
    for name, value in _ON_CPU.items():
        setattr(PLATFORM, name, value)
    with pretend_chip():
        load_general_plugins()


@contextmanager
def _serving(device):
    from vllm.model_executor.layers import rotary_embedding

    REGISTRY.revert()
    REGISTRY.apply(declarations_for(device))
    rotary_embedding._ROPE_DICT.clear()  # its layers hold an earlier device's ops
    with mock.patch.object(PLATFORM, "plugin_device", return_value=device):
        yield


@contextmanager
def ascend(**stack):
    """Yields a new device and its runtime. `stack` has fields of `Kernels`."""
    with pretend_chip(**stack) as runtime, _serving(device := PLATFORM.create_device()):
        device.describe()  # runs the trials, whose calls are not to be counted
        runtime.kernels.calls.clear()
        yield device, runtime


@contextmanager
def reference():
    with (
        pretend_chip() as runtime,
        _serving(ReferenceDevice(torch.device("cpu"))),
        mock.patch.object(PLATFORM, "worker_class", PluginPlatform.worker_class),
    ):
        yield
        assert not runtime.kernels.calls
