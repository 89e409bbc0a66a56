"""For `doctor`: finds flags with which a model that is too large would fit."""

import copy
from collections.abc import Iterator

from vllm.engine.arg_utils import AsyncEngineArgs

from backend_plugin.core.errors import PluginError
from backend_plugin.host.current import current_device
from backend_plugin.host.quantization.on_load import ROUNDINGS
from backend_plugin.host.startup.dry_run import ModelEstimate, estimate_arguments

# Lengths are multiples of this. A shorter context is of no use to suggest.
_LENGTH_STEP = 512
# Free memory changes from moment to moment, and the advice should outlast that.
_SHARE_OF_ROOM = 0.9


def ways_to_fit(arguments: AsyncEngineArgs, given: ModelEstimate) -> Iterator[str]:
    """Each is tried by the engine's own rules. Those that keep more precision come first."""
    if length := _fitting_length(arguments, given):
        yield f"--max-model-len {length}"
    capabilities = current_device().capabilities
    rounding_helps = capabilities.integer_weights and not capabilities.expands_rounded_weights
    if given.config.model_config.quantization or not rounding_helps:
        return
    for rounding in ROUNDINGS:
        rounded = _changed(arguments, quantization=rounding)
        try:
            estimate = estimate_arguments(rounded)
        except PluginError:  # this model cannot be rounded
            return
        if _fits(estimate):
            yield f"--quantization {rounding}"
            return
        if length := _fitting_length(rounded, estimate):
            yield f"--quantization {rounding} --max-model-len {length}"


def _fitting_length(arguments: AsyncEngineArgs, estimate: ModelEstimate) -> int | None:
    """Guess as if the cache grew in step with the length, and halve the guess until it fits."""
    try:
        room = estimate.cache_budget()
    except PluginError:  # no length would cure this
        return None
    if not 0 < room < estimate.demand.one_request:
        return None
    share = _SHARE_OF_ROOM * room / estimate.demand.one_request
    steps = int(share * estimate.config.model_config.max_model_len / _LENGTH_STEP)
    while steps:
        if _fits(estimate_arguments(_changed(arguments, max_model_len=steps * _LENGTH_STEP))):
            return steps * _LENGTH_STEP
        steps //= 2
    return None


def _fits(estimate: ModelEstimate) -> bool:
    try:
        estimate.cache_bytes()
    except PluginError:
        return False
    return True


def _changed(arguments: AsyncEngineArgs, **values: object) -> AsyncEngineArgs:
    changed = copy.copy(arguments)
    vars(changed).update(values)
    return changed
