"""The Ascend device."""

import os
from collections.abc import Callable

import torch

from backend_plugin.core.device import Capabilities, Replayer
from backend_plugin.core.log import warn_once
from backend_plugin.core.memory import Memory
from backend_plugin.devices.npu import stack, vendor
from backend_plugin.devices.npu.base import KERNEL_BLOCK
from backend_plugin.devices.npu.ops import NpuOps
from backend_plugin.devices.npu.replayer import GraphReplayer
from backend_plugin.devices.npu.trials import run_trials
from backend_plugin.devices.reference.device import ReferenceDevice
from backend_plugin.system.capture_lock import CAPTURE_LOCK

_DESCRIBED_TRIALS = ("scatter_write", "atb", "fused_window", "recurrent_delta", "chunked_delta")


class NpuDevice(ReferenceDevice):
    """Every process of the server constructs one, so only `start` may claim a chip."""

    name = "npu"
    ops: NpuOps

    def __init__(self) -> None:
        self._torch_npu = vendor.load()
        # Steps of every size would otherwise leave the allocator's segments in fragments. torch_npu
        # refuses its own variable beside the general one.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
        # torch_npu cannot start again in a forked child, and vLLM only watches for CUDA.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        stack.require_usable_stack()
        super().__init__(torch.device("npu", 0))
        self.capabilities = Capabilities(
            block_size_multiple=KERNEL_BLOCK,
            separate_state_storage=True,
            separate_keys_and_values=True,
            separate_rotary_keys=True,
            integer_weights=True,
            asynchronous=True,
            captures_graphs=True,
            expert_parallel=True,
        )
        self.ops = NpuOps(self.torch_device)
        self.gates = (stack.FLOAT32_PREFILL_STATE,)
        self.step_bytes = 0  # kept free for a step's temporaries, once they are measured
        self._runtime = self._torch_npu.npu
        self.started, self._free_at_start = False, 0

    def chip_count(self) -> int:
        return self._runtime.device_count()

    def choose_chip(self, index: int) -> None:
        """Call before `start`. `index` counts among the visible chips."""
        self.torch_device = self.ops.device = torch.device(self.torch_device.type, index)

    def start(self, threads: int | None) -> None:
        super().start(threads)
        self._runtime.set_device(self.torch_device.index)
        self.started, self._free_at_start = True, self.memory().free
        self._run_trials()

    def create_replayer(self) -> Replayer | None:
        if self.ops.trials["graphs"]:
            return GraphReplayer(self.ops)
        warn_once(f"Decode steps run without graphs, because of {self.ops.failed('graphs')}.")
        return None

    def memory(self) -> Memory:
        self._runtime.empty_cache()
        free, total = self._runtime.mem_get_info(self.torch_device.index)
        # HCCL's buffers and the kernels' own lie outside torch's allocator.
        own = max(
            self._runtime.memory_reserved(self.torch_device.index), self._free_at_start - free
        )
        return Memory(total, max(free - self.step_bytes, 0), own + self.step_bytes)

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The most device memory that `work` holds at once."""
        self._runtime.reset_peak_memory_stats()
        before = self._runtime.memory_allocated()
        work()
        self._runtime.synchronize()
        return self._runtime.max_memory_allocated() - before

    def fence(self) -> Callable[[], None]:
        event, index = self._runtime.Event(), self.torch_device.index
        self._runtime.set_device(index)  # each thread has a current chip of its own
        with CAPTURE_LOCK:
            event.record()

        def wait() -> None:
            self._runtime.set_device(index)
            with CAPTURE_LOCK:
                event.synchronize()

        return wait

    def describe(self) -> dict[str, str | int]:
        self._run_trials()
        trials = self.ops.trials
        sizes = [name[5:] for name in trials if name.startswith("head_") and trials[name]]
        return {
            **super().describe(),
            "chip": stack.chip_name(),
            "visible_chips": self.chip_count(),
            "cann": stack.cann_version(),
            "torch_npu": self._torch_npu.__version__,
            "fused_head_sizes": " ".join(sizes) or "none",
            **{name: "yes" if trials.get(name) else "no" for name in _DESCRIBED_TRIALS},
            "failed_trials": " ".join(name for name in trials if not trials[name]) or "none",
        }

    def _run_trials(self) -> None:
        if not self.ops.trials:
            run_trials(self.ops)
