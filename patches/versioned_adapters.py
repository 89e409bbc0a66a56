"""Ties each request to its LoRA adapter's weights as they were when the request arrived."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from backend_plugin.core.gates import symbol_exists
from backend_plugin.core.patch import Patch, Replacement

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

    from backend_plugin.host.lora.catalog import AdapterCatalog

_CORE = "vllm.v1.engine.core:EngineCore"
_CATALOG = "_backend_plugin_adapters"


def _catalog_of(core: "EngineCore") -> "AdapterCatalog | None":
    """None without --enable-lora. The calls then reach the workers, which refuse them."""
    if core.vllm_config.lora_config is None:
        return None
    if _CATALOG not in vars(core):
        from backend_plugin.host.lora.catalog import AdapterCatalog

        vars(core)[_CATALOG] = AdapterCatalog(core.model_executor)
    return vars(core)[_CATALOG]


def _add_request(add: Callable[..., None]) -> Callable[..., None]:
    def add_with_version(
        self: "EngineCore", request: "Request", *others: Any, **named: Any
    ) -> None:
        if request.lora_request is not None and (catalog := _catalog_of(self)):
            catalog.admit(request)
        add(self, request, *others, **named)

    return add_with_version


def _add_lora(original: Callable[..., bool]) -> Callable[..., bool]:
    def add(self: "EngineCore", lora_request: "LoRARequest") -> bool:
        catalog = _catalog_of(self)
        return catalog.add(lora_request) if catalog else original(self, lora_request)

    return add


def _remove_lora(original: Callable[..., bool]) -> Callable[..., bool]:
    def remove(self: "EngineCore", lora_id: int) -> bool:
        catalog = _catalog_of(self)
        return catalog.remove(lora_id) if catalog else original(self, lora_id)

    return remove


def _pin_lora(original: Callable[..., bool]) -> Callable[..., bool]:
    def pin(self: "EngineCore", lora_id: int) -> bool:
        catalog = _catalog_of(self)
        return catalog.pin(lora_id) if catalog else original(self, lora_id)

    return pin


def _list_loras(_: Callable[..., set[int]]) -> Callable[..., set[int]]:
    def ids(self: "EngineCore") -> set[int]:
        catalog = _catalog_of(self)
        return catalog.ids() if catalog else set()

    return ids


def _hash_version(keys_of: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def keys_with_version(request: "Request") -> list[Any]:
        # Each key only grows at its end, so KV cache events still show just the adapter's name.
        return [(*key, request.lora_request.lora_int_id) for key in keys_of(request)]

    return keys_with_version


def _note_failures(update: Callable[..., Any]) -> Callable[..., Any]:
    def update_after_failures(
        self: "Scheduler",
        scheduler_output: "SchedulerOutput",
        model_runner_output: "ModelRunnerOutput",
    ) -> Any:
        if failures := getattr(model_runner_output, "failures", None):
            from backend_plugin.host.lora.catalog import retire_failed_versions

            retire_failed_versions(scheduler_output, failures)
        return update(self, scheduler_output, model_runner_output)

    return update_after_failures


PATCH = Patch(
    name="versioned_adapters",
    reason=(
        "vLLM knows an adapter only by its id, name and path. When other weights are loaded under "
        "those, a running request changes weights in the middle of its answer, and later requests "
        "hit prefix cache blocks that the earlier weights computed."
    ),
    remove_when="vLLM tells the loads of an adapter apart, in its scheduler and its block hashes.",
    upstream="https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/lora/worker_manager.py",
    gate=symbol_exists(_CORE),
    replacements=(
        Replacement(f"{_CORE}.add_request", ("self", "request", "*"), _add_request),
        Replacement(f"{_CORE}.add_lora", ("self", "lora_request"), _add_lora),
        Replacement(f"{_CORE}.remove_lora", ("self", "lora_id"), _remove_lora),
        Replacement(f"{_CORE}.pin_lora", ("self", "lora_id"), _pin_lora),
        Replacement(f"{_CORE}.list_loras", ("self",), _list_loras),
        Replacement(
            "vllm.v1.core.kv_cache_utils:_gen_lora_extra_hash_keys", ("request",), _hash_version
        ),
        Replacement(
            "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
            ("self", "scheduler_output", "model_runner_output"),
            _note_failures,
        ),
    ),
)
