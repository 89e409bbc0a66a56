"""Makes the KV planner flag a drafter's cache groups from the runner's tags."""

from collections.abc import Callable
from typing import Any

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement


def _flag_tagged_groups(plan: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def plan_and_flag(
        vllm_config: Any, kv_cache_specs: list[dict[str, Any]], available_memory: list[int]
    ) -> list[Any]:
        speculation = vllm_config.speculative_config
        drops_blocks = speculation is not None and speculation.use_eagle_block_drop()
        tagged = {
            name
            for specs in kv_cache_specs
            for name, spec in specs.items()
            if drops_blocks and getattr(spec, "is_draft", False)
        }
        configs = plan(vllm_config, kv_cache_specs, available_memory)
        # Every stage lists every group, in one order, but with only its own layers. The
        # scheduler reads the first stage's flags, and the drafter is on the last.
        for parts in zip(*(config.kv_cache_groups for config in configs), strict=True):
            flag = any(not tagged.isdisjoint(part.layer_names) for part in parts)
            for part in parts:
                part.is_eagle_group = flag
        return configs

    return plan_and_flag


def _skip_warning(_: Callable[..., None]) -> Callable[..., None]:
    """It tells of a failed guess, which no longer matters."""
    return lambda vllm_config, kv_cache_groups: None


PATCH = Patch(
    name="kv_planner_draft_groups",
    reason=(
        "The planner guesses which cache groups are the drafter's. When the guess fails, every "
        "group drops its last block, and recurrent groups lose their prefix hits."
    ),
    upstream="https://github.com/vllm-project/vllm/pull/61455",
    gate=symbol_exists("vllm.v1.core.kv_cache_utils:_annotate_eagle_groups"),
    obsolete_when=symbol_exists("vllm.v1.kv_cache_interface:KVCacheSpec.is_draft"),
    replacements=(
        Replacement(
            "vllm.v1.core.kv_cache_utils:get_kv_cache_configs",
            ("vllm_config", "kv_cache_specs", "available_memory"),
            _flag_tagged_groups,
        ),
        Replacement(
            "vllm.v1.core.kv_cache_utils:_warn_if_unannotated_eagle_mamba",
            ("vllm_config", "kv_cache_groups"),
            _skip_warning,
        ),
    ),
)
