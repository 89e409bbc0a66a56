"""What shared code may ask of a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from backend_plugin.core.memory import Memory
from backend_plugin.core.ops import Ops
from backend_plugin.core.patch import Patch
from backend_plugin.core.plan import DeviceMetadata

FLOATING_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Capabilities:
    """How a device differs from others. Shared code reads these, and never tests its name."""

    dtypes: tuple[torch.dtype, ...] = FLOATING_DTYPES
    block_size_multiple: int = 1
    head_size_multiple: int = 1
    # True where the device's memory is the machine's main memory, which other programs need too.
    shares_host_memory: bool = False
    # True where each cache part needs a storage of its own. A device that compiles the model does,
    # because AOTAutograd rejects writes to views of one storage that differ in dtype.
    separate_state_storage: bool = False
    # True where an attention layer's cache is a pair of tensors, keys and values, each
    # [blocks, block_size, kv_heads, size]. It needs `separate_state_storage`.
    separate_keys_and_values: bool = False
    # True where a compiler writes a cache in place only if it is no view. Each part is then
    # allocated in its own dtype, and an attention layer's keys, values or latents are
    # [slots, kv_heads, size]. It needs `separate_keys_and_values`.
    flat_cache: bool = False
    # True where each new shape is compiled. The runner must then be a `PaddedModelRunner`.
    static_shapes: bool = False
    # True where `--quantization` and quantized checkpoints are supported.
    integer_weights: bool = False
    # True where the device is too poor at arithmetic on bytes to unpack a checkpoint's codes. Its
    # `prepare_*` ops then get each `QuantizedWeight` in CPU memory, and move it themselves.
    unpacks_on_host: bool = False
    # True where the attention ops take an int8 cache, with 8 more bytes for each token and head.
    integer_cache: bool = False
    # For a device that computes on the CPUs: about how many multiply-adds per second one thread
    # does in a large GEMM. The default --max-num-batched-tokens is derived from it.
    thread_speed: float = 25e9
    # True where `Ops.general_delta_rule` works on what the device's `plan_recurrence` returns.
    general_delta_rule: bool = False
    # True where `Ops.choose_keys` and `Ops.sparse_latent_attention` work on the device's latent
    # cache, and on what its `plan_attention` returns.
    sparse_attention: bool = False
    # True where `Ops.lookahead_attention` works on the device's KV cache, and on what its
    # `plan_attention` returns. The device must not pad or divide a step.
    lookahead_attention: bool = False
    # True where `Ops.mamba1_scan` works on what the device's `plan_recurrence` returns.
    mamba1_scan: bool = False
    # True where `Ops.layer_norm` and `Ops.encoder_attention` are faster than torch's functions.
    # They then also serve torch's LayerNorm, and the encoders of images and audio.
    fast_encoder_ops: bool = False
    # True where float16 is much slower than bfloat16, so that no default should choose it.
    slow_float16: bool = False
    # True where the host only queues work for the device. Tokens are then sampled without a wait,
    # and vLLM's async scheduling is on by default.
    asynchronous: bool = False
    # True where the replayer captures the device's own graphs. They cover collectives too, and
    # --enforce-eager turns them off.
    captures_graphs: bool = False
    # True where a latent cache is a pair of tensors: each token's latent, and its key's rotary
    # part. Each is [blocks, block_size, 1, size]. It needs `separate_state_storage`.
    separate_rotary_keys: bool = False
    # True where `Ops.mix_expert_share` skips the work of other ranks' experts.
    expert_parallel: bool = False
    # True where the device has no op for the weights that `--quantization` rounds, and holds them
    # as floats again. The flag then saves no memory.
    expands_rounded_weights: bool = False


class Replayer(Protocol):
    """Runs one model's forward passes, and may repeat recorded ops instead of calling the model.

    It may also have `run_for_rows`, as the CPU's has, which takes the rows of the output that will
    be read, and may leave anything in the others.
    """

    def run(
        self,
        forward: Callable[[Mapping[str, Any]], Any],
        inputs: Mapping[str, Any],
        plans: Sequence[DeviceMetadata],
    ) -> Any:
        """Return what `forward(inputs)` would. `plans` has each cache group's metadata."""


class Collectives(Protocol):
    """A quicker way for a group's ranks to exchange tensors than torch.distributed.

    A replay covers these calls. Each returns None, on every rank, for a tensor that it cannot take.
    """

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor | None:
        """Add the ranks' tensors in float32, in the order of the ranks."""

    def all_gather(self, x: torch.Tensor, dim: int) -> torch.Tensor | None: ...


class Device(Protocol):
    """Constructing a device loads its libraries, and raises PluginError if it cannot run.

    It may also have `connect_ranks`, as the CPU has, which returns its `Collectives`.
    """

    name: str
    torch_device: torch.device
    capabilities: Capabilities
    # The device's own changes to vLLM. It may also have `gates`, a sequence of `NamedGate`.
    patches: Sequence[Patch]

    @property
    def ops(self) -> Ops: ...

    def start(self, threads: int | None) -> None:
        """Claim the hardware for this worker process, before any weight is loaded."""

    def finish_loading(self) -> None:
        """Called once, after all weights are loaded and before the first step."""

    def wrap_model(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """Return what a forward pass calls in the model's place. It gets keyword arguments."""

    def create_replayer(self) -> Replayer | None:
        """Return None if the device cannot replay, so that every forward pass calls the model."""

    def memory(self) -> Memory: ...

    def allocate_cache(self, size: int) -> torch.Tensor:
        """`size` bytes of zeros, as int8."""

    def claim_blocks(self, caches: Sequence[torch.Tensor], blocks: slice) -> None:
        """A hint that these blocks are about to be used for the first time. It changes no data."""

    def fence(self) -> Callable[[], None]:
        """Return a function that waits for the work that is queued so far.

        Any thread may call that function, and may use the device afterwards.
        """

    def describe(self) -> dict[str, str | int]:
        """Facts for the start-up log and `backend-plugin doctor`."""
