"""Where the ranks of a machine run: its data-parallel replicas, and --numa-bind.

vLLM's own handling of both is for GPUs. So the front end takes these settings out of the config's
fields, and hands them to the workers as a `Placement`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vllm.config import ModelConfig, ParallelConfig, VllmConfig

from backend_plugin.core.device import Device
from backend_plugin.core.memory import Allowance
from backend_plugin.system.numa import NumaBinding

_ATTRIBUTE = "_backend_plugin_placement"
_SEPARATE_SERVERS = "Run a server for each replica, on its own CPUs, behind your load balancer."


@dataclass(frozen=True)
class Placement:
    replicas: int  # on this machine
    binding: NumaBinding | None
    free_bytes: int | None = None  # on this machine, before any of several replicas had started
    allowance: Allowance | None = None  # in a worker that must keep to a share of the memory


class _ReplicatedModelConfig(ModelConfig):
    """vLLM spreads the experts of a model over its replicas, which then step together.

    Here each replica holds the whole model. To get independent engines, as for a dense model, the
    config hides its experts from vLLM until a worker has it.
    """

    @property
    def is_moe(self) -> bool:
        return False


def placement_of(parallel: ParallelConfig) -> Placement:
    if settled := vars(parallel).get(_ATTRIBUTE):
        return settled
    nodes, cpus = parallel.numa_bind_nodes, parallel.numa_bind_cpus
    binding = NumaBinding(nodes, cpus) if parallel.numa_bind or nodes or cpus else None
    return Placement(max(parallel.data_parallel_size_local, 1), binding)


def place_on_machine(parallel: ParallelConfig, local_rank: int) -> tuple[int, int]:
    """This rank's number among those of all replicas on its machine, and their count."""
    # Ray places the ranks itself, and then tells each of them the devices on its node.
    placed = parallel.assigned_physical_gpu_ids if parallel.use_ray else None
    ranks = len(placed) if placed else parallel.local_world_size
    replicas = placement_of(parallel).replicas
    replica = (parallel.data_parallel_rank_local or 0) % replicas
    return replica * ranks + local_rank % ranks, replicas * ranks


def settle_placement(config: VllmConfig, device: Device) -> None:
    parallel, placement = config.parallel_config, placement_of(config.parallel_config)
    if placement.replicas > 1 and placement.free_bytes is None:
        placement = replace(placement, free_bytes=device.memory().free)
    vars(parallel)[_ATTRIBUTE] = placement
    # vLLM would start each process under numactl, on the node of its GPU.
    parallel.numa_bind, parallel.numa_bind_nodes, parallel.numa_bind_cpus = False, None, None
    if parallel.data_parallel_size > 1 and config.model_config and config.model_config.is_moe:
        config.model_config.__class__ = _ReplicatedModelConfig


def set_allowance(parallel: ParallelConfig, allowance: Allowance | None) -> None:
    vars(parallel)[_ATTRIBUTE] = replace(placement_of(parallel), allowance=allowance)


def show_experts(config: VllmConfig) -> None:
    if type(config.model_config) is _ReplicatedModelConfig:
        config.model_config.__class__ = ModelConfig
        config.parallel_config.is_moe_model = True


def placement_problems(config: VllmConfig, device: Device) -> Iterator[tuple[str, str]]:
    parallel, on_cpu = config.parallel_config, device.capabilities.shares_host_memory
    if placement_of(parallel).binding and not on_cpu:
        yield f"--numa-bind on the {device.name} device", "Start the server under numactl."
    if parallel.data_parallel_size == 1:
        return
    with_others = {
        f"the {device.name} device": not on_cpu,
        "Ray": parallel.use_ray or parallel.data_parallel_backend == "ray",
        "an external load balancer": parallel.data_parallel_external_lb,
        "KV transfer": config.kv_transfer_config is not None,
    }
    for other in filter(with_others.get, with_others):
        yield f"--data-parallel-size above 1 with {other}", _SEPARATE_SERVERS
