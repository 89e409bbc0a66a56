"""The Ascend device's worker."""

from typing import cast

from backend_plugin.core.log import logger
from backend_plugin.core.memory import format_bytes
from backend_plugin.devices.npu.device import NpuDevice
from backend_plugin.devices.npu.placement import chip_index
from backend_plugin.devices.npu.runner import NpuModelRunner
from backend_plugin.host.current import current_device
from backend_plugin.host.worker import PluginWorker


class NpuWorker(PluginWorker):
    runner_class = NpuModelRunner
    model_runner: NpuModelRunner

    def init_device(self) -> None:
        device, parallel = cast(NpuDevice, current_device()), self.parallel_config
        assigned = parallel.assigned_physical_gpu_ids
        device.choose_chip(
            chip_index(self.local_rank, parallel.world_size, assigned, device.chip_count())
        )
        super().init_device()

    def determine_available_memory(self) -> int:
        # The shared estimate of activations leaves out masks and the ops' workspaces, so a step is
        # measured. The estimate is still added, to cover sampling, drafting and fragmentation.
        device = self.model_runner.device
        device.step_bytes = self.model_runner.measure_largest_step()
        logger.info("The largest step takes %s.", format_bytes(device.step_bytes))
        return super().determine_available_memory()
