"""The worker: vLLM's executor calls these methods, by name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from backend_plugin.core.errors import PluginError, UnsupportedError
from backend_plugin.core.imports import import_class
from backend_plugin.core.log import logger
from backend_plugin.core.memory import format_bytes
from backend_plugin.host.cache.planner import describe_layers
from backend_plugin.host.current import current_device
from backend_plugin.host.lora.store import AdapterStore
from backend_plugin.host.lora.version import AdapterVersion, Reading
from backend_plugin.host.model_runner import PluginModelRunner
from backend_plugin.host.parallel.placement import show_experts
from backend_plugin.host.parallel.process_groups import start_process_groups, stop_process_groups
from backend_plugin.host.profiling import NOT_ENABLED, Profiling
from backend_plugin.host.refused_calls import RefusedCalls, raise_on_last_rank
from backend_plugin.host.sizing.cache_size import choose_cache_bytes
from backend_plugin.host.sizing.memory_share import take_memory_share
from backend_plugin.host.sizing.threads import ComputeThreads, describe_rank
from backend_plugin.host.tasks.task import StepOutput
from backend_plugin.system.collector import collecting_only_new_objects

if TYPE_CHECKING:
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata


class PluginWorker(RefusedCalls, WorkerBase):
    runner_class: ClassVar[type[PluginModelRunner]] = PluginModelRunner
    model_runner: PluginModelRunner
    _threads: ComputeThreads | None = None  # stays None if a subclass replaces `init_device`

    def __init__(self, vllm_config: VllmConfig, *arguments: Any, **named: Any) -> None:
        show_experts(vllm_config)
        super().__init__(vllm_config, *arguments, **named)
        self._profiling = Profiling(vllm_config, self.rank, self.local_rank)

    def init_device(self) -> None:
        device = current_device()
        take_memory_share(self.parallel_config, device, self.local_rank)
        self._threads = ComputeThreads(self.vllm_config, device, self.local_rank)
        device.start(self._threads.budget.threads)
        self.device = device.torch_device
        described = describe_rank(self._threads.budget, device)
        facts = ", ".join(f"{name}: {value}" for name, value in described.items())
        logger.info("Serving on the %s device (%s).", device.name, facts.replace("_", " "))
        start_process_groups(
            self.vllm_config, self.rank, self.local_rank, self.distributed_init_method
        )
        set_random_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if load_dummy_weights:
            raise UnsupportedError("elastic scaling", "Restart with the new size.")
        with set_current_vllm_config(self.vllm_config), collecting_only_new_objects():
            self.model_runner = self.runner_class(self.vllm_config, current_device())
        current_device().finish_loading()

    def get_model(self) -> nn.Module:
        return self.model_runner.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self.model_runner.task.names

    def get_kv_cache_layer_configs(self) -> Mapping[str, object]:
        with set_current_vllm_config(self.vllm_config):
            return describe_layers(self.vllm_config)

    get_kv_cache_spec = get_kv_cache_layer_configs  # its name before vLLM 0.35

    def get_supported_kv_cache_layouts(self) -> list[str]:
        """All ranks must give the same answer, even a pipeline stage without attention layers."""
        backend = import_class(current_platform.attention_backend_class)
        return [layout.name for layout in backend.supported_kv_cache_layouts()]

    def determine_available_memory(self) -> int:
        drafter = self.model_runner.drafter.model if self.model_runner.drafter else None
        with set_current_vllm_config(self.vllm_config):
            size = choose_cache_bytes(self.vllm_config, self.get_model(), current_device(), drafter)
        logger.info("The KV cache takes up to %s.", format_bytes(size))
        return size

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self.model_runner.create_cache(kv_cache_config)

    def get_kv_connector_handshake_metadata(
        self,
    ) -> dict[tuple[int, int], "KVConnectorHandshakeMetadata"] | None:
        transfer = self.model_runner.transfer
        return transfer.introduction() if transfer else None

    def compile_or_warm_up_model(self) -> CompilationTimes:
        with self._exiting_on_failure():
            self.model_runner.warm_up()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def execute_model(self, scheduler_output: SchedulerOutput) -> StepOutput | None:
        if self._threads:
            self._threads.begin_step(sum(scheduler_output.num_scheduled_tokens.values()))
        with self._exiting_on_failure(), self._profiling.step(scheduler_output):
            output = self.model_runner.execute(scheduler_output)
        if self._threads and output is not None:  # otherwise the step ends in `sample_tokens`
            self._threads.end_step()
        return output

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> StepOutput:
        with self._exiting_on_failure():
            output = self.model_runner.sample(grammar_output)
        if self._threads:
            self._threads.end_step()
        return output

    def probe_forward(self) -> str | None:
        """For `/health_generate`. vLLM wants an error returned, not raised."""
        try:
            self.execute_dummy_batch()
        except Exception as error:
            logger.exception("The readiness probe failed.")
            return f"{type(error).__name__}: {error}"
        return None

    def execute_dummy_batch(self) -> None:
        with self._exiting_on_failure():
            self.model_runner.run_trial_token()

    def profile(
        self,
        is_start: bool = True,
        profile_prefix: str | None = None,
        *,
        delay_iterations: int | None = None,
        max_iterations: int | None = None,
        profiler_kwargs: dict[str, Any] | None = None,
    ) -> None:
        bounds = {"delay_iterations": delay_iterations, "max_iterations": max_iterations}
        try:
            if self.vllm_config.profiler_config.profiler is None:
                raise PluginError(NOT_ENABLED)
            if is_start:
                self._profiling.start(profile_prefix, profiler_kwargs, **bounds)
            else:
                self._profiling.stop()
        except Exception as error:
            raise_on_last_rank(self, error)

    def synchronize_device(self) -> None:
        current_device().fence()()

    def read_adapter(self, version: AdapterVersion, unchanged: str) -> Reading:
        """This and the next two are called by the engine core's `AdapterCatalog`."""
        return self._adapter_store().read(version, unchanged)

    def pin_adapter(self, adapter_id: int, version: AdapterVersion) -> str:
        return self._adapter_store().pin(adapter_id, version)

    def drop_adapter(self, adapter_id: int, versions: list[int]) -> None:
        self._adapter_store().drop(adapter_id, versions)

    def list_loras(self) -> set[int]:
        """Only the engine core knows the adapters by the ids that users gave them."""
        return set()

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return self.model_runner.take_drafts()

    def reset_encoder_cache(self) -> None:
        if media := self.model_runner.media:
            media.encoded.clear()

    def shutdown(self) -> None:
        self._profiling.stop()
        # Start-up may have failed before there was a runner.
        if (runner := getattr(self, "model_runner", None)) and runner.transfer:
            runner.transfer.close()
        stop_process_groups()

    def _adapter_store(self) -> AdapterStore:
        assert self.model_runner.adapters, "there is a catalog only with --enable-lora"
        return self.model_runner.adapters.store

    @contextmanager
    def _exiting_on_failure(self) -> Iterator[None]:
        """If there are several ranks, one that fails exits, which stops the engine.

        vLLM would only log the error and go on. The other ranks would still be waiting for this
        step's tensors, and would take those of the next step for them.
        """
        try:
            yield
        except Exception as error:
            if self.vllm_config.parallel_config.world_size == 1:
                raise
            logger.exception("Rank %d failed in the middle of a step, and exits.", self.rank)
            raise SystemExit(1) from error
