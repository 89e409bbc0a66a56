"""The Gaudi device."""

import os
from collections.abc import Callable

import torch

from backend_plugin.core.device import Capabilities
from backend_plugin.core.memory import Memory
from backend_plugin.devices.hpu import vendor
from backend_plugin.devices.hpu.accelerator import accelerator_patches
from backend_plugin.devices.hpu.ops import HpuOps
from backend_plugin.devices.reference.device import ReferenceDevice


class HpuDevice(ReferenceDevice):
    name = "hpu"
    ops: HpuOps

    def __init__(self) -> None:
        self.bridge = vendor.Bridge()
        # Forked workers may hang as they exit, and would miss the variables that the bridge reads.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        super().__init__(torch.device(vendor.TORCH_DEVICE))
        self.ops = HpuOps(self.torch_device, self.bridge)
        self.capabilities = Capabilities(
            dtypes=(torch.bfloat16, torch.float32),
            block_size_multiple=16,
            separate_state_storage=True,
            separate_keys_and_values=True,
            flat_cache=True,
            static_shapes=True,
            integer_weights=True,
            unpacks_on_host=True,
            expands_rounded_weights=True,
            asynchronous=True,
        )
        self.patches = accelerator_patches(self.bridge)
        self.started = False
        self._reserved = 0

    def start(self, threads: int | None) -> None:
        super().start(threads)
        self.started, self._reserved = True, 0

    def finish_loading(self) -> None:
        self.bridge.mark_step()

    def memory(self) -> Memory:
        free, total = self.bridge.free_and_total_memory()
        free = max(0, free - self._reserved)
        return Memory(total, free, own=total - free)

    def reserve_peak_of(self, work: Callable[[], None]) -> int:
        """From now on, `memory` counts what `work` needs as taken."""
        self._reserved = self.bridge.peak_memory_of(work)
        return self._reserved

    def fence(self) -> Callable[[], None]:
        self.bridge.mark_step()  # an event covers only what was submitted
        return self.bridge.record_event()

    def describe(self) -> dict[str, str | int]:
        return {
            "card": self.bridge.card_name(),
            "cards": self.bridge.card_count(),
            "gaudi_software": self.bridge.version,
            "mode": "lazy" if self.bridge.lazy else "eager or compiled",
            **self.ops.support.describe(),
            "threads": self.thread_count(),
        }
