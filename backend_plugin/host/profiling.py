"""Runs torch's profiler in a worker, for `--profiler-config` and `/start_profile`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.utils import get_worker_rank_suffix
from vllm.profiler.wrapper import TorchProfilerWrapper
from vllm.v1.core.sched.output import SchedulerOutput

from backend_plugin.compat.probes import call_with_accepted
from backend_plugin.core.errors import PluginError

NOT_ENABLED = (
    "The profiler is off. Start with --profiler-config.profiler=torch and "
    "--profiler-config.torch_profiler_dir=FOLDER."
)


class Profiling:
    def __init__(self, config: VllmConfig, rank: int, local_rank: int) -> None:
        self._config, self._rank, self._local_rank = config, rank, local_rank
        self._profiler: TorchProfilerWrapper | None = None

    def start(self, prefix: str | None, profiler_kwargs: Any, **bounds: int | None) -> None:
        """Older releases of vLLM send neither `profiler_kwargs` nor any `bounds`."""
        if prefix and ("/" in prefix or "\0" in prefix):
            raise PluginError(f"The profile's prefix {prefix!r} cannot be part of a file's name.")
        if self._profiler is None or not self._profiler.is_running:
            replica = f"replica{self._config.parallel_config.data_parallel_index}"
            parts = prefix, replica, get_worker_rank_suffix(global_rank=self._rank)
            self._profiler = call_with_accepted(
                TorchProfilerWrapper,
                profiler_config=self._config.profiler_config,
                worker_name="_".join(filter(None, parts)),
                local_rank=self._local_rank,
                activities=["CPU"],
                profiler_kwargs=profiler_kwargs,
            )
        call_with_accepted(self._profiler.start, **bounds)

    def stop(self) -> None:
        if self._profiler:
            self._profiler.stop()

    def step(self, step: SchedulerOutput) -> AbstractContextManager[Any]:
        """Counts the step, and names it in the trace."""
        if self._profiler is None:
            return nullcontext()
        self._profiler.step()
        counts = step.num_scheduled_tokens.values()
        return self._profiler.annotate_context_manager(
            f"step of {sum(counts)} tokens in {len(counts)} requests"
        )
