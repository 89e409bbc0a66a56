"""Makes the KV planner flag a drafter's cache groups from the runner's tags."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec


def _flag_tagged_groups(
    configure: Callable[..., list["KVCacheConfig"]],
) -> Callable[..., list["KVCacheConfig"]]:
    def configure_and_flag(
        vllm_config: "VllmConfig",
        kv_cache_specs: list[dict[str, "KVCacheSpec"]],
        available_memory: list[int],
    ) -> list["KVCacheConfig"]:
        speculation = vllm_config.speculative_config
        drops_blocks = speculation is not None and speculation.use_eagle_block_drop()
        tagged = {
            name
            for specs in kv_cache_specs
            for name, spec in specs.items()
            if drops_blocks and getattr(spec, "is_draft", False)
        }
        configs = configure(vllm_config, kv_cache_specs, available_memory)
        # Each pipeline stage lists the same groups in the same order, but with only its own
        # layers. The scheduler reads the first stage's flags and the drafter is on the last
        # stage, so a group is flagged on all stages if it has a draft layer on any.
        for parts in zip(*(config.kv_cache_groups for config in configs), strict=True):
            flag = any(not tagged.isdisjoint(part.layer_names) for part in parts)
            for part in parts:
                part.is_eagle_group = flag
        return configs

    return configure_and_flag


def _skip_warning(_: Callable[..., None]) -> Callable[..., None]:
    """vLLM warns that it could not guess the drafter's groups, but we flag them ourselves."""
    return lambda vllm_config, kv_cache_groups: None


PATCH = Patch(
    name="kv_planner_draft_groups",
    reason=(
        "The planner guesses which cache groups are the drafter's. When the guess fails, every "
        "group drops its last block, and recurrent groups lose their prefix hits."
    ),
    remove_when="vLLM 0.32 is no longer supported. Later releases read the tag.",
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
