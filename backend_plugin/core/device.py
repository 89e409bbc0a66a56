"""What shared code may ask of a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from backend_plugin.core.memory import Memory
from backend_plugin.core.ops import Ops
from backend_plugin.core.patch import Patch

FLOATING_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Capabilities:
    """Shared code asks these, never a device's name."""

    dtypes: tuple[torch.dtype, ...] = FLOATING_DTYPES
    block_size_multiple: int = 1
    head_size_multiple: int = 1
    # True where the device's memory is the host's, which other programs need too.
    shares_host_memory: bool = False
    # True where steps are compiled: AOTAutograd rejects writes to views of one storage that differ
    # in dtype, as a convolution state and a recurrent state do.
    separate_state_storage: bool = False
    # True where an attention layer's cache is a pair of tensors, keys and values, each
    # [blocks, block_size, kv_heads, size]. It needs `separate_state_storage`.
    separate_keys_and_values: bool = False
    # True where each new shape is compiled. The runner must then be a `PaddedModelRunner`.
    static_shapes: bool = False
    # True where `--quantization` and quantized checkpoints are taken.
    integer_weights: bool = False
    # True where the attention ops take an int8 cache, with 8 more bytes for each token and head.
    integer_cache: bool = False
    # Where the host's CPUs compute: roughly how many multiply-adds a thread does in a second of a
    # large matrix product. It sizes the default step.
    thread_speed: float = 25e9


class Replayer(Protocol):
    """Runs one model's passes, and may repeat a pass's ops without calling the model."""

    def run(
        self,
        forward: Callable[[Mapping[str, Any]], Any],
        inputs: Mapping[str, Any],
        plans: Sequence[Any],
    ) -> Any:
        """What `forward(inputs)` returns. `plans` are those that its layers would be given."""


class Device(Protocol):
    """Constructing a device loads its libraries, and raises PluginError if it cannot run."""

    name: str
    torch_device: torch.device
    capabilities: Capabilities
    patches: Sequence[Patch]  # gates on the device's own stack

    @property
    def ops(self) -> Ops: ...

    def start(self, threads: int | None) -> None:
        """Claim the hardware for this worker process, before any weight is loaded."""

    def finish_loading(self) -> None:
        """The weights are in place, and steps follow."""

    def wrap_model(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """What a pass calls in the model's place, with keyword arguments."""

    def create_replayer(self) -> Replayer | None:
        """None where every pass calls the model."""

    def memory(self) -> Memory: ...

    def allocate_cache(self, size: int) -> torch.Tensor:
        """`size` bytes of zeros, as int8."""

    def claim_blocks(self, caches: Sequence[torch.Tensor], blocks: slice) -> None:
        """A hint that these blocks are about to be used for the first time. It changes no data."""

    def fence(self) -> Callable[[], None]:
        """Mark the work queued so far. Any thread may call the result, to wait for that work and
        then to use the device itself."""

    def describe(self) -> dict[str, str | int]:
        """Facts for the start-up log and `backend-plugin doctor`."""
