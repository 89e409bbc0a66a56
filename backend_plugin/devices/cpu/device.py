"""The CPU device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from backend_plugin.core.device import Capabilities, Collectives
from backend_plugin.core.log import best_effort
from backend_plugin.devices.cpu import tuning
from backend_plugin.devices.cpu.amx_trial import check_amx
from backend_plugin.devices.cpu.extension import load_extension
from backend_plugin.devices.cpu.first_touch import make_resident
from backend_plugin.devices.cpu.ops import CpuOps
from backend_plugin.devices.cpu.replay.replayer import CpuReplayer
from backend_plugin.devices.cpu.shared_segment import share_segment
from backend_plugin.devices.cpu.steady_activations import SteadyActivations
from backend_plugin.devices.cpu.uncompiled import uncompiled
from backend_plugin.devices.reference.device import ReferenceDevice
from backend_plugin.settings import Variables
from backend_plugin.system import numa
from backend_plugin.system.machine import Machine

# The multiply-adds that one thread does in a second. AVX2 and NEON are near the default. The
# figures for AMX and for NEON with bfloat16 are cautious guesses.
_THREAD_SPEEDS = {
    "amx": 200e9,
    "neon_bf16": 60e9,
    "avx512_bf16": 100e9,
    "avx512_vnni": 40e9,
    "avx512": 40e9,
    "portable": 8e9,
}


class CpuDevice(ReferenceDevice):
    name = "cpu"

    def __init__(self, machine: Machine | None = None) -> None:
        super().__init__(torch.device("cpu"), machine)
        self._keeps_freed_memory = Variables.read().keeps_freed_memory()
        self._extension = load_extension()
        if isa := Variables.read().isa:
            self._extension.select_isa(isa)
        self.ops = ops = CpuOps(torch.ops.backend_plugin)
        check_amx(self._extension, torch.ops.backend_plugin)
        isa = self._extension.selected_isa()
        # Expanding compact weights takes instructions. Only a CPU with bfloat16 dot products has
        # time to spare for that, since on others a few rows already keep it busy.
        ops.compacts = isa in ("amx", "avx512_bf16")
        self.capabilities = Capabilities(
            block_size_multiple=16,
            head_size_multiple=2,
            shares_host_memory=True,
            integer_weights=True,
            integer_cache=True,
            general_delta_rule=True,
            sparse_attention=True,
            lookahead_attention=True,
            mamba1_scan=True,
            fast_encoder_ops=True,
            slow_float16=isa in ("amx", "avx512_bf16", "neon_bf16"),
            thread_speed=_THREAD_SPEEDS.get(isa, Capabilities.thread_speed),
        )

    def start(self, threads: int | None) -> None:
        # This must come before the thread pool starts, because threads inherit the policy.
        with best_effort("interleave memory across NUMA nodes"):
            if len(nodes := self.machine.numa_nodes()) > 1:
                numa.interleave_memory(nodes)
        super().start(threads)

    def finish_loading(self) -> None:
        with best_effort("tune the memory allocator"):
            tuning.release_freed_memory()
            if self._keeps_freed_memory:
                tuning.keep_freed_memory()

    def claim_blocks(self, caches: Sequence[torch.Tensor], blocks: slice) -> None:
        make_resident([cache[blocks] for cache in caches], torch.get_num_threads())

    def wrap_model(self, model: Callable[..., Any]) -> Callable[..., Any]:
        return uncompiled(SteadyActivations(model, torch.ops.backend_plugin))

    def connect_ranks(
        self, rank: int, gather: Callable[[Any], list[Any]], timeout_seconds: float
    ) -> Collectives | None:
        """Every rank of a group calls this. `gather` lists the value that each has given it."""
        return share_segment(rank, gather, timeout_seconds)

    def create_replayer(self) -> CpuReplayer:
        return CpuReplayer(self._extension)

    def describe(self) -> dict[str, str | int]:
        return {
            "instruction_set": self._extension.selected_isa(),
            "runnable_instruction_sets": ", ".join(self._extension.runnable_isas()),
            "threads": self.thread_count(),
        }
