"""The reference device."""

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch

from backend_plugin.core.device import Capabilities, Replayer
from backend_plugin.core.gates import NamedGate
from backend_plugin.core.log import best_effort
from backend_plugin.core.memory import Memory
from backend_plugin.core.ops import Ops
from backend_plugin.core.patch import Patch
from backend_plugin.devices.reference.ops import ReferenceOps
from backend_plugin.system.machine import Machine
from backend_plugin.system.threads import thread_budget


class ReferenceDevice:
    name = "reference"
    _threads: int | None = None  # set by `start`

    def __init__(self, torch_device: torch.device, machine: Machine | None = None) -> None:
        self.torch_device = torch_device
        self.machine = machine or Machine()
        self.capabilities = Capabilities(
            shares_host_memory=torch_device.type == "cpu",
            integer_weights=True,
            general_delta_rule=True,
            sparse_attention=True,
            lookahead_attention=True,
            mamba1_scan=True,
        )
        self.ops: Ops = ReferenceOps(torch_device)
        self.patches: Sequence[Patch] = ()
        self.gates: Sequence[NamedGate] = ()

    def start(self, threads: int | None) -> None:
        self._threads = threads or self.choose_threads()
        torch.set_num_threads(self._threads)

    def choose_threads(self, threads: int | None = None) -> int:
        """The threads that the first rank would get without vLLM's flags.

        `threads` is the user's own setting, if there is one.
        """
        on_cpu = self.capabilities.shares_host_memory
        return thread_budget(self.machine, threads, on_cpu, ranks=None).threads

    def thread_count(self) -> int:
        return self._threads or self.choose_threads()

    def finish_loading(self) -> None:
        pass

    def wrap_model(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return model

    def create_replayer(self) -> Replayer | None:
        return None

    def memory(self) -> Memory:
        if self.capabilities.shares_host_memory:
            return self.machine.memory()
        free, total = torch.accelerator.get_memory_info(self.torch_device)
        return Memory(total, free, own=torch.accelerator.memory_reserved(self.torch_device))

    def allocate_cache(self, size: int) -> torch.Tensor:
        if not self.capabilities.shares_host_memory:
            return torch.zeros(size, dtype=torch.int8, device=self.torch_device)
        # Fresh pages read as zeros and cost nothing until used, so start-up does not wait for them.
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with best_effort("put the KV cache in huge pages"):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=torch.int8)

    def claim_blocks(self, caches: Sequence[torch.Tensor], blocks: slice) -> None:
        pass

    def fence(self) -> Callable[[], None]:
        if self.torch_device.type == "cpu":
            return lambda: None
        event = torch.Event(self.torch_device)
        event.record()
        return event.synchronize

    def describe(self) -> dict[str, str | int]:
        return {"torch_device": str(self.torch_device), "threads": self.thread_count()}
