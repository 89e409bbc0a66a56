"""The Ascend ops. Linear layers and experts stay in plain torch, on the chip."""

from backend_plugin.devices.npu.attention import NpuAttentionOps
from backend_plugin.devices.npu.elementwise import NpuElementwiseOps
from backend_plugin.devices.npu.recurrent import NpuRecurrentOps


class NpuOps(NpuAttentionOps, NpuElementwiseOps, NpuRecurrentOps):
    pass
