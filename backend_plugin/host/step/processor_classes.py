"""Finds the custom logits processors, and checks a request's `extra_args` against them.

vLLM has had two interfaces for them. The one that keeps requests in *slots* is in every supported
release. The one that follows a persistent *batch* is in the releases before 0.34.
"""

from collections.abc import Sequence
from importlib import metadata
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from backend_plugin.compat.probes import has_symbol
from backend_plugin.core.errors import PluginError, UnsupportedError

ENTRY_POINT_GROUP = "vllm.logits_processors"
_SLOT_INTERFACE = "vllm.v1.worker.gpu.sample.logits_processor.LogitsProcessor"


def processor_classes(config: VllmConfig) -> list[type[Any]]:
    """The installed processors and then those of `--logits-processors`, as vLLM orders them."""
    given = config.model_config.logits_processors or ()
    if config.model_config.runner_type == "pooling":
        if given:
            raise UnsupportedError("--logits-processors with a pooling model", "Leave it out.")
        return []
    installed = filter(is_enabled, metadata.entry_points(group=ENTRY_POINT_GROUP))
    classes = [load_processor(source) for source in (*installed, *given)]
    for found in classes:
        if config.speculative_config and not uses_slots(found):
            raise UnsupportedError(
                f"speculative decoding with the logits processor {found.__name__}",
                f"Its interface has no rows for drafts. Port it to {_SLOT_INTERFACE}, or leave "
                "--speculative-config out.",
            )
    return classes


def is_enabled(point: metadata.EntryPoint) -> bool:
    return envs.VLLM_PLUGINS is None or point.name in envs.VLLM_PLUGINS


def load_processor(source: metadata.EntryPoint | str | type[Any]) -> type[Any]:
    """A string has the form `module:Class`."""
    if isinstance(source, str):
        if source.count(":") != 1:
            raise PluginError(f"Write the logits processor {source} as module:Class.")
        source = metadata.EntryPoint(source, source, ENTRY_POINT_GROUP)
    name = source.value if isinstance(source, metadata.EntryPoint) else repr(source)
    try:
        found = source.load() if isinstance(source, metadata.EntryPoint) else source
    except Exception as error:
        raise PluginError(f"The logits processor {name} cannot be imported: {error!r}.") from error
    if not isinstance(found, type) or not (uses_slots(found) or _follows_batch(found)):
        raise PluginError(f"The logits processor {name} is not a subclass of {_SLOT_INTERFACE}.")
    return found


def uses_slots(processor: type[Any]) -> bool:
    return issubclass(processor, LogitsProcessor)


def validate_extra_args(classes: Sequence[type[Any]], params: SamplingParams) -> None:
    """Raises the error that vLLM turns into this request's failure, HTTP 400."""
    if not classes and (unread := (params.extra_args or {}).keys() - {"kv_transfer_params"}):
        raise VLLMValidationError(
            f"extra_args (vllm_xargs) has {min(map(repr, unread))}, but no logits processor is "
            "loaded that could read it. Leave it out, or start with --logits-processors.",
            parameter="extra_args",
        )
    for processor in classes:
        try:
            processor.validate_params(params)
        except ValueError as error:
            raise VLLMValidationError(str(error)) from error


def _follows_batch(processor: type[Any]) -> bool:
    if not has_symbol("vllm.v1.sample.logits_processor:LogitsProcessor"):
        return False
    from vllm.v1.sample.logits_processor import LogitsProcessor as BatchInterface

    return issubclass(processor, BatchInterface)
