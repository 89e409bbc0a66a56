"""vLLM's adapter manager, over our layers. It keeps the recent adapters, and assigns the slots."""

from collections.abc import Collection, Mapping

from torch import nn
from vllm.config import VllmConfig
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LRUCacheLoRAModelManager

from backend_plugin.core.device import Device
from backend_plugin.host.lora.layers import LayerSlots


class PluginLoRAManager(LRUCacheLoRAModelManager):
    def __init__(
        self, model: nn.Module, layers: Mapping[str, LayerSlots], config: VllmConfig, device: Device
    ) -> None:
        self._layers, scheduler = layers, config.scheduler_config
        super().__init__(
            model=model,
            max_num_seqs=scheduler.max_num_seqs,
            max_num_batched_tokens=scheduler.max_num_batched_tokens,
            vocab_size=config.model_config.get_vocab_size(),
            lora_config=config.lora_config,
            device=device.torch_device,
            vllm_config=config,
        )

    def keep(self, adapter: LoRAModel, in_use: Collection[int]) -> None:
        """Keeps an adapter in memory for later, unless that would push out one that is in use."""
        busy = [one for number, one in self.list_adapters().items() if number in in_use]
        if len(busy) < self.capacity:
            for one in (*busy, adapter):
                self._register(one)

    def assign_slots(self, adapters: Collection[LoRAModel]) -> dict[int, int]:
        """Gives each of a step's adapters a slot, and returns the slots by the adapters' ids."""
        # Those that are present go first, which makes them too recent to be pushed out by the rest.
        known, active = self.list_adapters(), set(self.lora_index_to_id)
        for adapter in sorted(
            adapters, key=lambda one: (one.id not in active, one.id not in known)
        ):
            self._register(adapter)
            self.activate_adapter(adapter.id)
        return {adapter.id: self.lora_index_to_id.index(adapter.id) for adapter in adapters}

    def _register(self, adapter: LoRAModel) -> None:
        if len(self) >= self.capacity and self.get_adapter(adapter.id) is None:
            self.remove_oldest_adapter()
        self.add_adapter(adapter)

    def _create_lora_modules(self) -> None:
        for path, layer in self._layers.items():
            self.register_module(path, layer)

    def _init_punica_wrapper(self, max_num_batched_tokens: int, vllm_config: VllmConfig) -> None:
        """A wrapper would keep the tokens' slots where a replay cannot see them change."""

    def _create_merged_loras_inplace(self, lora_model: LoRAModel) -> None:
        """`Placement` has already gathered the factors of each fused layer."""
