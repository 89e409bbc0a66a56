"""The calls that vLLM's engine or routes can send a worker, and that ours refuses by name."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.core.errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase

_RESTART = "Restart the server with the new weights."


def sleep_refusal() -> UnsupportedError:
    return UnsupportedError(
        "sleep mode, or releasing the KV cache", "Sleep level 0 works: it pauses the scheduler."
    )


def raise_on_last_rank(worker: "WorkerBase", error: Exception) -> None:
    """The executor reads the ranks' replies in order, and stops at the first error.

    Any reply after that one would be taken for the next call's.
    """
    if worker.rank == worker.vllm_config.parallel_config.world_size - 1:
        raise error


def _refuse(error: Callable[[], UnsupportedError]) -> Callable[..., None]:
    def refuse(self: "WorkerBase", *args: object, **kwargs: object) -> None:
        raise_on_last_rank(self, error())

    return refuse


def _unsupported(subject: str, way_out: str) -> Callable[..., None]:
    return _refuse(lambda: UnsupportedError(subject, way_out))


class RefusedCalls:
    """Mixed in before vLLM's worker base, which would raise errors that name no cause."""

    sleep = wake_up = discard = _refuse(sleep_refusal)
    add_lora = remove_lora = pin_lora = _unsupported(
        "LoRA without --enable-lora, or through calls to the workers themselves",
        "Start with that flag, and use the engine's own add_lora, remove_lora and pin_lora.",
    )
    get_encoder_timing_stats = _unsupported("timing the encoder", "Time whole requests.")
    get_simple_cpu_offload_num_cpu_blocks = _unsupported("KV offloading", "Serve without it.")
    checkpoint_prepare = checkpoint_restore = _unsupported(
        "process checkpoints", "Start the server anew."
    )
    elastic_ep_execute = reinitialize_distributed = handle_ft_command = _unsupported(
        "elastic scaling or fault tolerance", "Restart the server."
    )
    save_sharded_state = save_tensorized_model = compute_weight_checksums = _unsupported(
        "reading the weights back", "They are packed for this device: use the original checkpoint."
    )
    reload_weights = reset_weights = update_config = _unsupported("reloading weights", _RESTART)
    init_weight_transfer_engine = shutdown_weight_transfer_engine = _unsupported(
        "weight transfer", _RESTART
    )
    start_weight_update = start_draft_weight_update = update_weights = finish_weight_update = (
        _unsupported("weight updates", _RESTART)
    )
    extend_kv_cache = set_kv_cache_reclaimable = _unsupported(
        "the extensible KV cache", "Leave out --enable-extensible-kv-cache."
    )
