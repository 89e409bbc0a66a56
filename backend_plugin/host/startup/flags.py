"""Judges the flags as the user gave them, before vLLM or a model's config hook changes anything.

Afterwards a value that the user chose cannot be told from one that vLLM filled in. vLLM also stops
at the first GPU flag that it dislikes, so a user with nine such flags would need nine attempts.
"""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode
from vllm.config.quantization import resolve_quantization_config
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS

from backend_plugin.core.device import FLOATING_DTYPES, Device
from backend_plugin.core.log import logger, warn_once
from backend_plugin.host.attention import INTEGER_CACHE
from backend_plugin.host.quantization.fields import MODELSLIM_NAME
from backend_plugin.host.quantization.registry import ROUND_OR_LEAVE_OUT
from backend_plugin.host.startup.environment import entry_point_problems, warn_of_idle_variables
from backend_plugin.host.startup.flag_lists import FLAGS_BY_CAPABILITY, IDLE_FLAGS, WORKING_FLAGS
from backend_plugin.host.startup.problems import report_unsupported
from backend_plugin.host.startup.refusals import cache_dtype_advice, refusal_of, rounding_problems

# Flags that hold a section of settings, with the settings in it that only draw a warning.
_IDLE_IN_SECTIONS = {
    "attention_config": ("sparse_mla_prefill_workspace_factor",),
    "aux_output_config": (),
    "kernel_config": ("ir_op_priority", "enable_flashinfer_autotune", "enable_jit_warmup"),
    "mamba_config": (),
}
# Sections in which only these settings are refused, unless they have one of these values.
_REFUSED_IN_SECTIONS: dict[str, dict[str, tuple[object, ...]]] = {
    "compilation_config": {
        "mode": (None, CompilationMode.NONE),
        "cudagraph_mode": (None, CUDAGraphMode.NONE),
    },
}
_OPENED_LATER = ("gguf", MODELSLIM_NAME)  # values of --quantization that vLLM has yet to learn
_CACHE_DTYPES = ("auto", *(str(dtype).removeprefix("torch.") for dtype in FLOATING_DTYPES))
# Deployments for GPUs carry these, to ask for a cache of half the size.
_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_per_token_head")


@dataclasses.dataclass(frozen=True)
class Verdict:
    problems: list[tuple[str, str]]  # each one's subject and way out
    needless: list[str]  # the flags that are refused, or that have no effect
    usable: EngineArgs  # without the problems, so that the other checks can run


def check_flags(arguments: EngineArgs, device: Device) -> EngineArgs:
    """Reports the problems, and returns arguments without them."""
    verdict = judge_flags(arguments, device)
    report_unsupported([*verdict.problems, *entry_point_problems()])
    warn_of_idle_variables(device)
    return verdict.usable


def judge_flags(arguments: EngineArgs, device: Device) -> Verdict:
    defaults = _defaults()
    given = {
        name: value
        for name in defaults
        if _is_set(value := getattr(arguments, name, None), defaults[name])
    }
    # vLLM expands its own shorthands, such as --quantization fp8_per_block, into this field. The
    # method is refused later by its name, and the user never gave this flag.
    if given.get("quantization_config") == resolve_quantization_config(
        arguments.quantization, None
    ):
        given.pop("quantization_config", None)
    refused = {name: list(_problems(name, value, device)) for name, value in given.items()}
    problems = [problem for found in refused.values() for problem in found]
    usable = copy.copy(arguments) if problems or _asks_for_fp8_cache(arguments) else arguments
    if _asks_for_fp8_cache(arguments) and device.capabilities.integer_cache:
        logger.info(
            "--kv-cache-dtype %s gives this backend's 8-bit cache, %s.",
            arguments.kv_cache_dtype,
            INTEGER_CACHE,
        )
        usable.kv_cache_dtype = INTEGER_CACHE
    needless = [name for name, found in refused.items() if found or _is_idle(name, device)]
    for name in needless if problems else ():
        setattr(usable, name, defaults[name])
    return Verdict(problems, [_flag_of(name) for name in needless], usable)


def check_fp8_flag(arguments: EngineArgs) -> EngineArgs:
    """For an unquantized model, vLLM would set up rounding of its own, and may fail at that."""
    if arguments.quantization != "fp8":
        return arguments
    problems = list(rounding_problems(copy.copy(arguments).create_model_config()))
    report_unsupported(problems)
    usable = copy.copy(arguments)
    usable.quantization = None if problems else "fp8"
    return usable


def _asks_for_fp8_cache(arguments: EngineArgs) -> bool:
    return arguments.kv_cache_dtype in _FP8_CACHES


def _defaults() -> dict[str, Any]:
    """Read from the class, because making an instance would ask the hub for the default model."""
    return {
        field.name: field.default_factory()
        if field.default_factory is not dataclasses.MISSING
        else field.default
        for field in dataclasses.fields(AsyncEngineArgs)
    }


def _is_set(value: object, default: object) -> bool:
    """Whether the user asks for something. "auto" does not, nor does turning off what is off."""
    default = getattr(default, "default", default)  # inside a pydantic Field
    return value not in (None, "auto", default) and bool(value or default)


def _problems(name: str, value: Any, device: Device) -> Iterator[tuple[str, str]]:
    flag = _flag_of(name)
    if _works_by_capability(name, device):
        return
    if name == "kv_cache_dtype":
        integers = [INTEGER_CACHE, *_FP8_CACHES] if device.capabilities.integer_cache else []
        if value not in (*_CACHE_DTYPES, *integers):
            yield f"{flag} {value}", cache_dtype_advice(device)
    elif name == "quantization":
        # vLLM would stop at a name that it lacks, and offer methods that need a GPU.
        if value not in (*QUANTIZATION_METHODS, *_OPENED_LATER):
            yield f"{flag} {value}", ROUND_OR_LEAVE_OUT
    elif name in _IDLE_IN_SECTIONS:
        for setting in _changed_settings(value):
            if setting in _IDLE_IN_SECTIONS[name]:
                _warn_of(f"{flag}.{setting}")
            else:
                yield refusal_of(f"{flag}.{setting}")
    elif name in _REFUSED_IN_SECTIONS:
        rules = _REFUSED_IN_SECTIONS[name]
        for setting, allowed in rules.items():
            if getattr(value, setting) not in allowed:
                yield refusal_of(f"{flag}.{setting}")
        for setting in _changed_settings(value):
            if setting not in rules:
                _warn_of(f"{flag}.{setting}")
    elif name in IDLE_FLAGS:
        _warn_of(flag)
    elif name not in WORKING_FLAGS:
        yield refusal_of(flag)


def _is_idle(name: str, device: Device) -> bool:
    return name in IDLE_FLAGS and not _works_by_capability(name, device)


def _works_by_capability(name: str, device: Device) -> bool:
    return name in FLAGS_BY_CAPABILITY and getattr(device.capabilities, FLAGS_BY_CAPABILITY[name])


def _flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _changed_settings(section: Any) -> list[str]:
    default = type(section)()
    names = (field.name for field in dataclasses.fields(section) if field.init)
    return [name for name in names if getattr(section, name) != getattr(default, name)]


def _warn_of(flag: str) -> None:
    warn_once(f"{flag} has no effect on vllm-backend-plugin.")
