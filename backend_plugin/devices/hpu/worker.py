"""The Gaudi device's worker and model runner."""

from backend_plugin.core.device import Device
from backend_plugin.core.log import logger
from backend_plugin.core.memory import format_bytes
from backend_plugin.devices.hpu import vendor
from backend_plugin.devices.hpu.layer_inputs import prepare_metadata
from backend_plugin.devices.hpu.placement import place_rank
from backend_plugin.devices.hpu.platform import HpuPlatform
from backend_plugin.host.padded_runner import PaddedModelRunner
from backend_plugin.host.vllm_types import VllmConfig
from backend_plugin.host.worker import PluginWorker


class HpuModelRunner(PaddedModelRunner):
    def __init__(self, config: VllmConfig, device: Device) -> None:
        super().__init__(config, device)
        self._bridge = HpuPlatform.hpu_device().bridge
        # Lazy mode then compiles one layer's graph and reuses it, not one of the whole model.
        self.layers.after_each = self._bridge.mark_step
        self.layers.prepare_metadata = prepare_metadata

    def warm_up(self) -> None:
        # Not earlier, because graphs compiled for the memory profile would not fit the real cache.
        if not self._bridge.lazy and not self.config.model_config.enforce_eager:
            self.layers.compile(vendor.COMPILE_BACKEND)
        super().warm_up()


class HpuWorker(PluginWorker):
    runner_class = HpuModelRunner
    model_runner: HpuModelRunner

    def init_device(self) -> None:
        cards = HpuPlatform.hpu_device().bridge.card_count()
        parallel = self.parallel_config
        assigned = parallel.assigned_physical_gpu_ids or ()
        place_rank(self.local_rank, parallel.world_size, cards, assigned)
        super().init_device()

    def determine_available_memory(self) -> int:
        peak = HpuPlatform.hpu_device().reserve_peak_of(self.model_runner.run_largest_passes)
        logger.info("The largest pass took %s, which is kept free.", format_bytes(peak))
        return super().determine_available_memory()
