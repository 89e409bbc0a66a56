"""Gives vLLM our defaults for the size of a step, where the machine's CPUs run the model."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.compat.patching import rebound
from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

_TARGET = "vllm.engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args"


def _with_our_defaults(fill_in: Callable[..., None]) -> Callable[..., None]:
    def fill_in_ours(
        self: "EngineArgs",
        usage_context: "UsageContext | None",
        model_config: "ModelConfig",
        parallel_config: "ParallelConfig",
    ) -> None:
        from vllm.usage.usage_lib import UsageContext

        from backend_plugin.host.current import current_device
        from backend_plugin.host.sizing.step_size import default_step, least_default_step

        device = current_device()
        if not device.capabilities.shares_host_memory:
            return fill_in(self, usage_context, model_config, parallel_config)
        is_offline = usage_context == UsageContext.LLM_CLASS
        tokens, requests = default_step(self, model_config, parallel_config, device, is_offline)
        defaults = {usage_context: tokens}, {usage_context: requests}
        least = 0 if self.max_num_batched_tokens else least_default_step(self, model_config)
        # vLLM then adjusts these defaults to the other flags, as it would adjust its own.
        with rebound("step_size_from_compute", self, get_batch_defaults=lambda _: defaults):
            fill_in(self, usage_context, model_config, parallel_config)
        self.max_num_batched_tokens = max(self.max_num_batched_tokens or 0, least)
        return None

    return fill_in_ours


PATCH = Patch(
    name="step_size_from_compute",
    reason=(
        "vLLM sizes a step by the device's memory, so a machine with much RAM gets the steps of "
        "the largest GPUs, and each long prompt freezes every stream."
    ),
    remove_when="a platform can supply the defaults for the size of a step.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/engine/arg_utils.py",
    gate=symbol_exists("vllm.engine.arg_utils:EngineArgs.get_batch_defaults"),
    replacements=(
        Replacement(
            _TARGET,
            ("self", "usage_context", "model_config", "parallel_config"),
            _with_our_defaults,
        ),
    ),
    late_targets=("vllm.engine.arg_utils:EngineArgs.get_batch_defaults",),
)
