"""A stand-in for Intel's bridge, on CPU tensors. It agrees with Intel's documentation as we read
it, which is all that it can prove.

`import torch` loads it, as it does the real one, so it also reaches spawned workers.
"""

from collections import Counter

from backend_plugin.devices.hpu import vendor

# The index makes `.to()` copy, so a dispatch mode sees what is sent to the device.
vendor.TORCH_DEVICE = "cpu:0"

calls = Counter()


def autoload():
    pass
